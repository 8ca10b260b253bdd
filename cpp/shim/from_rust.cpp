// The C functions that rust/c defines. A linker takes from an archive only what something names.
#include <te_overlap/matmul.h>
#include <te_overlap/te_overlap.h>

#include <tuple>

// It stands for all of rust/c/src/report.rs, which only Python calls.
extern "C" void nvte_overlap_private_skip_ending();

namespace {

[[gnu::used]] constexpr std::tuple kFromRust{
    &nvte_overlap_version,
    &nvte_overlap_calls,
    &nvte_overlap_last_error,
    &nvte_overlap_group_create,
    &nvte_overlap_group_check,
    &nvte_overlap_group_destroy,
    &nvte_overlap_all_gather_matmul,
    &nvte_overlap_matmul_reduce_scatter,
    &nvte_overlap_matmul_all_reduce,
    &nvte_overlap_matmul,
    &nvte_overlap_private_skip_ending,
};

}  // namespace
