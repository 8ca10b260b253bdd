# A user's project, which finds the installed package or, given TE_OVERLAP_SOURCE, adds the source.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(TE_OVERLAP_SOURCE)
  add_subdirectory("${TE_OVERLAP_SOURCE}" te-overlap)
else()
  find_package(te_overlap 0.1 REQUIRED)
endif()

add_library(program OBJECT ../use_classes.cpp ../../../cpp/compat/old_cublas.cpp)
target_link_libraries(program PRIVATE te_overlap::te_overlap)

# TE is named first, where it would win if the order mattered.
add_executable(with_shared $<TARGET_OBJECTS:program>)
target_link_libraries(with_shared PRIVATE te_overlap::te te_overlap::te_overlap)
add_executable(with_static $<TARGET_OBJECTS:program>)
target_link_libraries(with_static PRIVATE te_overlap::te te_overlap::static)
set_target_properties(with_shared with_static PROPERTIES ENABLE_EXPORTS ON)
