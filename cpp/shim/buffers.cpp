// The functions that name an object by its buffer: those of te_overlap.h, and the Python layer's.
#include <te_overlap/te_overlap.h>

#include "objects.h"

namespace te_overlap {
namespace {

using transformer_engine::CommOverlapP2PBase;

// Names the protected members.
struct Protected : CommOverlapP2PBase {
  static constexpr auto kBuffer = &Protected::_ubuf;
  static constexpr auto kSlots = &Protected::_ubufs;
};

NVTEShape shape_of(size_t rows, size_t cols) { return {{rows, cols}, 2}; }

}  // namespace

// The Python layer comes here whenever a length changes, so nothing is looked up or made twice.
void show_shape(const Halves &object) {
  const Members members = object.rust->members();
  const Matrix &buffer = members.buffer;
  const auto dtype = static_cast<transformer_engine::DType>(buffer.dtype);
  size_t data = buffer.rowwise.data;
  (object.self->*Protected::kBuffer)
      .set_rowwise_data(to_pointer(data), dtype, shape_of(buffer.rows, buffer.cols));
  if (!object.self->is_p2p_overlap()) return;

  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-static-cast-downcast): only that class says yes above
  auto &slots = static_cast<CommOverlapP2PBase *>(object.self)->*Protected::kSlots;
  const NVTEShape slot_shape = shape_of(buffer.rows / slots.size(), buffer.cols);
  for (TensorWrapper &slot : slots) {
    slot.set_rowwise_data(to_pointer(data), dtype, slot_shape);
    data += members.slot_bytes;
  }
}

}  // namespace te_overlap

using te_overlap::owner_of;

const char *nvte_overlap_set_shape(const void *buffer, size_t rows, size_t cols, int dtype,
                                   size_t scale_bytes) {
  const auto object = owner_of(buffer);
  if (object.rust == nullptr)
    return "te-overlap: nvte_overlap_set_shape: no object has this buffer";
  return te_overlap::reason_for_failure("nvte_overlap_set_shape", [&] {
    object.rust->set_shape(rows, cols, dtype, scale_bytes);
    te_overlap::show_shape(object);
  });
}

void *nvte_overlap_scales(const void *buffer) {
  const auto *object = owner_of(buffer).rust;
  return object == nullptr ? nullptr : te_overlap::to_pointer(object->members().scales);
}

uint64_t nvte_overlap_calls_on(const void *buffer) {
  const auto *object = owner_of(buffer).rust;
  return object == nullptr ? 0 : object->calls();
}

// Has reports use `name` for the object.
extern "C" void nvte_overlap_private_name_buffer(const void *buffer, const char *name) {
  const auto *object = owner_of(buffer).rust;
  if (object != nullptr) object->name_buffer(te_overlap::bytes_of(name));
}

// Counts a call that has ended in Python, before it reached the object.
extern "C" void nvte_overlap_private_refused(const void *buffer, const char *reason) {
  const auto *object = owner_of(buffer).rust;
  if (object != nullptr) object->count_refused(te_overlap::bytes_of(reason));
}

// Gives the object's group the timeout of the job's process group.
extern "C" void nvte_overlap_private_job_timeout(const void *buffer, uint64_t milliseconds) {
  const auto *object = owner_of(buffer).rust;
  if (object != nullptr) object->follow_job_timeout(milliseconds);
}
