# The googletest suite. It also builds alone: see CONTRIBUTING.md.
cmake_minimum_required(VERSION 3.21)

if(NOT TARGET te_overlap::te_overlap)
  project(te_overlap_tests LANGUAGES CXX)
  include(Standalone.cmake)
endif()

# The tests name the fields of a case, which takes C++20.
set(CMAKE_CXX_STANDARD 20)
find_package(Threads REQUIRED)

find_path(TE_OVERLAP_GOOGLETEST src/gtest-all.cc PATHS /usr/src/googletest/googletest
          DOC "googletest's sources")
if(TE_OVERLAP_GOOGLETEST)
  add_library(te_overlap_googletest STATIC EXCLUDE_FROM_ALL
              "${TE_OVERLAP_GOOGLETEST}/src/gtest-all.cc")
  target_include_directories(te_overlap_googletest SYSTEM PUBLIC "${TE_OVERLAP_GOOGLETEST}/include"
                             PRIVATE "${TE_OVERLAP_GOOGLETEST}")
  target_compile_options(te_overlap_googletest PRIVATE -O0 -fno-sanitize=all)
  set(googletest te_overlap_googletest)
else()
  find_package(GTest REQUIRED)
  set(googletest GTest::gtest)
endif()

file(GLOB harness_sources CONFIGURE_DEPENDS harness/*.cpp)
add_library(te_overlap_test_harness OBJECT ${harness_sources})
target_include_directories(te_overlap_test_harness PUBLIC .)
target_link_libraries(
  te_overlap_test_harness PUBLIC te_overlap::te_overlap te_overlap::te ${googletest}
                                 te_overlap_warnings Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(te_overlap_test_harness PRIVATE -O1)

# Under MPI every launch is a run of mpirun, so that build takes only the tests that concern it.
if(TE_OVERLAP_MPI)
  set(program te_overlap_mpi_test)
  set(test_sources mpi_test.cpp)
else()
  set(program te_overlap_test)
  file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
endif()
add_executable(${program} ${test_sources} host_nccl.cpp)
# Its functions have NCCL's names with types of its own, and te-overlap looks them up at run time.
set_source_files_properties(host_nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                     SKIP_PRECOMPILE_HEADERS ON)
target_link_options(${program} PRIVATE "LINKER:--export-dynamic-symbol=nccl*")
# harness/te_gemm.cpp goes ahead of TE's own.
target_link_options(${program} PRIVATE LINKER:--export-dynamic-symbol=nvte_cublas_gemm)
target_link_libraries(${program} PRIVATE te_overlap_test_harness)
target_compile_options(${program} PRIVATE -O0)

# The stand-in for NCCL by itself, beside the library, where tests/pytorch looks for it.
add_library(te_overlap_host_nccl MODULE host_nccl.cpp host_nccl_alone.cpp)
target_include_directories(te_overlap_host_nccl PRIVATE .)
target_link_libraries(te_overlap_host_nccl PRIVATE te_overlap::te_headers te_overlap_warnings)
set_target_properties(te_overlap_host_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")

# Most of a file's compile time goes to googletest's and CUDA's headers. A unity build parses them
# once and is the fastest from cold. Otherwise they are precompiled, and an edit rebuilds one file.
option(TE_OVERLAP_TESTS_UNITY "Compile the C++ tests as one unit" OFF)
foreach(target te_overlap_test_harness ${program})
  if(TE_OVERLAP_TESTS_UNITY)
    set_target_properties(
      ${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
                UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  else()
    target_precompile_headers(${target} PRIVATE <gtest/gtest.h> <chrono> <functional>
                              <transformer_engine/comm_gemm_overlap.h>)
  endif()
endforeach()

# One ctest test a suite, whose tests then share their ranks.
foreach(source IN LISTS test_sources)
  file(STRINGS "${source}" suites REGEX "^TEST(_F)?\\(")
  list(TRANSFORM suites REPLACE "^TEST(_F)?\\(([A-Za-z0-9]+),.*" "\\2")
  list(REMOVE_DUPLICATES suites)
  foreach(suite IN LISTS suites)
    add_test(NAME cpp.${suite} COMMAND ${program} "--gtest_filter=${suite}.*")
    set_tests_properties(cpp.${suite} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
    if(TE_OVERLAP_MPI)
      set_tests_properties(cpp.${suite} PROPERTIES LABELS mpi)
    endif()
  endforeach()
endforeach()
if(TEST cpp.Memory)
  # They read how much of the GPU is free.
  set_tests_properties(cpp.Memory cpp.RestartSoak PROPERTIES RUN_SERIAL ON)
  # It takes a minute under the sanitizers, and reaches no C++ of the library that Operations does not.
  set_tests_properties(cpp.FusedGemm PROPERTIES LABELS unsanitized)
endif()

# Only the top-level project builds the library as it is shipped.
if(TARGET te_overlap_shim)
  set(lists "${CMAKE_CURRENT_SOURCE_DIR}/exports/both-layouts.txt")
  if(TE_OVERLAP_LAYOUT STREQUAL B)
    list(APPEND lists "${CMAKE_CURRENT_SOURCE_DIR}/exports/layout-b.txt")
  endif()
  add_test(NAME cpp.exports COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/exports/check"
                                    $<TARGET_FILE:te_overlap::te_overlap> ${lists})
endif()
