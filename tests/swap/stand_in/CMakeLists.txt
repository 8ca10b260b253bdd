# A project in the shape of TE's: the same project, target and source names. tests/swap/check copies
# it, adds TE's public headers and writes the sources. Tensors come from the real TE library.
cmake_minimum_required(VERSION 3.21)
project(transformer_engine LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

include("${TE_OVERLAP_SOURCE}/cpp/cmake/TransformerEngine.cmake")
te_overlap_import_headers("${TE_OVERLAP_SOURCE}/cpp/compat" OFF)
te_overlap_import_library()
# Inside TE it is for the swap to say which layout this is.
set_property(TARGET te_overlap::te_headers PROPERTY INTERFACE_COMPILE_DEFINITIONS "")

file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}" comm_gemm*/* core/*)
add_library(transformer_engine SHARED ${sources})
set_target_properties(transformer_engine PROPERTIES OUTPUT_NAME stand_in)
target_include_directories(transformer_engine PUBLIC include "${TE_OVERLAP_SOURCE}/include")
target_link_libraries(transformer_engine PUBLIC te_overlap::te)
target_link_options(transformer_engine PRIVATE LINKER:--no-undefined)

add_executable(use_classes "${TE_OVERLAP_SOURCE}/tests/swap/use_classes.cpp"
                           "${TE_OVERLAP_SOURCE}/cpp/compat/old_cublas.cpp")
add_executable(use_sockets "${TE_OVERLAP_SOURCE}/tests/swap/use_sockets.cpp"
                           "${TE_OVERLAP_SOURCE}/cpp/compat/old_cublas.cpp")
foreach(program use_classes use_sockets)
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  target_link_libraries(${program} PRIVATE transformer_engine)
endforeach()
