# The workers behind `te-overlap bench`. They link stock TE only: te-overlap is preloaded into them.
# The command looks for them beside the libraries.
add_library(te_overlap_bench_link OBJECT
  cpp/channel.cpp
  cpp/gpu_memory.cpp
  cpp/link.cpp
  cpp/stock_peers.cpp
  cpp/stopwatch.cpp)
target_link_libraries(te_overlap_bench_link
  PUBLIC te_overlap::te_headers te_overlap_warnings ${CMAKE_DL_LIBS})

# Single calls from C++.
add_executable(te-overlap-bench-worker
  cpp/interfaces.cpp
  cpp/nccl_stand_in.cpp
  cpp/operands.cpp
  cpp/worker.cpp)
target_include_directories(te-overlap-bench-worker PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(te-overlap-bench-worker PRIVATE te_overlap_bench_link te_overlap::te)
set_target_properties(te-overlap-bench-worker PROPERTIES
  # TE and te-overlap must see the functions of CUDA and NCCL that the worker defines.
  ENABLE_EXPORTS ON
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")

# Whole layers and calls from PyTorch: a Python program, and the library that it preloads.
add_library(te_overlap_bench_peers MODULE cpp/for_pytorch.cpp)
target_link_libraries(te_overlap_bench_peers
  PRIVATE te_overlap_bench_link "${TE_OVERLAP_CUDA_RUNTIME}")
set_target_properties(te_overlap_bench_peers PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/te-overlap-bench-pytorch")
file(GLOB modules CONFIGURE_DEPENDS python/*.py)
foreach(module ${modules})
  configure_file("${module}" "${PROJECT_BINARY_DIR}/te-overlap-bench-pytorch/" COPYONLY)
endforeach()
# The package that belongs to these libraries, whichever is installed.
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/python/te_overlap"
     "${PROJECT_BINARY_DIR}/te-overlap-bench-pytorch/te_overlap" SYMBOLIC)
