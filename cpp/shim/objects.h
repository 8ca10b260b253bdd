// Gives each C++ object its Rust half. TE's classes have no member to spare, and their inline
// default constructors leave the members as they find them, so the halves are kept in a table by
// address.
#ifndef TE_OVERLAP_SHIM_OBJECTS_H_
#define TE_OVERLAP_SHIM_OBJECTS_H_

#include <transformer_engine/comm_gemm_overlap.h>

#include <vector>

#include "gemm.h"

namespace te_overlap {

using transformer_engine::CommOverlapCore;

// Sets up the object together with the other ranks. With MPI it corrects the ranks in `arguments`.
Members attach(CommOverlapCore *self, Construction &arguments,
               const std::vector<size_t> &buffer_shape, const ExtAllgatherOp &all_gather);

// Throws for an object that was not attached.
const Object &rust_half(const CommOverlapCore *self);

struct Halves {
  CommOverlapCore *self = nullptr;
  const Object *rust = nullptr;
};

// The attached object whose buffer starts there. Both are null if there is none.
Halves owner_of(const void *buffer);

// Brings _ubuf and _ubufs up to date with the buffer's shape.
void show_shape(const Halves &object);

// Does nothing for an object that was not attached.
void detach(const CommOverlapCore *self) noexcept;

// For destructors. At exit TE destroys its pool of tensor handles, perhaps before a static object
// of the caller's. From then on this empties `tensor`, so that nothing goes back to the pool.
void abandon_if_exiting(TensorWrapper &tensor) noexcept;
// For constructors, so that the above can know.
void watch_for_exit();

// Any operation with a GEMM. `extra` is B_copy or rs_output, and `scale_inv` that of an FP8 buffer.
void overlap(const CommOverlapCore *self, Operation operation, const GemmCall &call,
             NVTETensor extra, cudaStream_t stream, const float *scale_inv = nullptr);

// TE's own definition, whatever is loaded ahead of it. Null if there is none.
void *symbol_in_te(const char *name);

// Throws if this library was built for another TE than the one in the process.
void require_fit();

}  // namespace te_overlap

#endif  // TE_OVERLAP_SHIM_OBJECTS_H_
