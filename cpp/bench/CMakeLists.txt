# The worker behind `te-overlap bench`. It links stock TE only: te-overlap is preloaded into it.
add_executable(te-overlap-bench-worker
  channel.cpp
  gpu_memory.cpp
  layer.cpp
  peer_link.cpp
  stock_peers.cpp
  stopwatch.cpp
  worker.cpp)
target_include_directories(te-overlap-bench-worker PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(te-overlap-bench-worker
  PRIVATE te_overlap::te te_overlap_warnings ${CMAKE_DL_LIBS})
set_target_properties(te-overlap-bench-worker PROPERTIES
  # TE's library must see the CUDA runtime functions that stock_peers.cpp defines.
  ENABLE_EXPORTS ON
  # The command looks for the worker beside the libraries.
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
