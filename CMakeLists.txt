# Builds te-overlap as a library that goes ahead of Transformer Engine's. To build it into TE's own
# library instead, see cpp/cmake/swap.cmake.
cmake_minimum_required(VERSION 3.21)

file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(te_overlap VERSION ${version} LANGUAGES CXX)

option(TE_OVERLAP_MPI "Bootstrap over MPI, for a TE built with NVTE_UB_WITH_MPI" OFF)
option(TE_OVERLAP_TESTS "Build the tests" OFF)
option(TE_OVERLAP_BENCH "Build the benchmark's worker and libte_overlap_mirror.so" OFF)
set(TE_OVERLAP_SANITIZE "" CACHE STRING "Sanitizers for the C++ code, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(TE_OVERLAP_SANITIZE)
  add_compile_options(-fsanitize=${TE_OVERLAP_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${TE_OVERLAP_SANITIZE})
endif()

include(GNUInstallDirs)
include(cpp/cmake/Cargo.cmake)
include(cpp/cmake/TransformerEngine.cmake)
te_overlap_choose_te("${PROJECT_SOURCE_DIR}/.deps/te-2.21.0/transformer_engine")
te_overlap_import_headers("${PROJECT_SOURCE_DIR}/cpp/compat" ${TE_OVERLAP_MPI})
te_overlap_import_library()

add_library(te_overlap_warnings INTERFACE)
target_compile_options(te_overlap_warnings INTERFACE -Wall -Wextra)

# The Rust core.
te_overlap_add_crate(bridge te-overlap-bridge)
add_library(te_overlap::core STATIC IMPORTED GLOBAL)
set_target_properties(
  te_overlap::core PROPERTIES IMPORTED_LOCATION "${bridge_ARCHIVE}"
                              INTERFACE_LINK_LIBRARIES "${TE_OVERLAP_SYSTEM_LIBRARIES}")
add_dependencies(te_overlap::core bridge_cargo)

# The shim, compiled once for all the libraries.
file(GLOB shim_sources CONFIGURE_DEPENDS cpp/shim/*.cpp)
file(GLOB comm_gemm_sources CONFIGURE_DEPENDS cpp/comm_gemm/*.cpp)
add_library(te_overlap_shim OBJECT ${shim_sources} ${comm_gemm_sources})
add_dependencies(te_overlap_shim bridge_cargo)
target_include_directories(te_overlap_shim PRIVATE include cpp cpp/shim)
target_include_directories(te_overlap_shim SYSTEM PRIVATE "${bridge_INCLUDE}")
target_link_libraries(te_overlap_shim PRIVATE te_overlap::te_headers te_overlap_warnings)
if(comm_gemm_sources)
  target_compile_definitions(te_overlap_shim PRIVATE TE_OVERLAP_COMM_GEMM)
endif()
# TE's functions must be bound at their first call: a preloaded library is also loaded into
# processes that have no TE.
target_compile_options(te_overlap_shim PRIVATE -fplt)

function(te_overlap_add_library name type)
  add_library(${name} ${type} $<TARGET_OBJECTS:te_overlap_shim>)
  target_include_directories(${name} INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                               "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(${name} PUBLIC te_overlap::te_headers PRIVATE ${ARGN})
  if(type STREQUAL SHARED)
    set(exports "${PROJECT_SOURCE_DIR}/cpp/exports.map")
    target_link_options(${name} PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,lazy
                                        LINKER:--gc-sections)
    set_property(TARGET ${name} APPEND PROPERTY LINK_DEPENDS "${exports}")
  endif()
endfunction()

# Behind TE's library, either of these would be ignored without a word. Link options come first on
# the command line, so each names itself there, and the order in target_link_libraries is free.
te_overlap_add_library(te_overlap SHARED te_overlap::core)
target_sources(te_overlap PRIVATE cpp/preload/te_functions.cpp)
add_library(te_overlap::te_overlap ALIAS te_overlap)
target_link_options(
  te_overlap INTERFACE
  "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:te_overlap::te_overlap>,--pop-state")

te_overlap_add_library(te_overlap_static STATIC te_overlap::core)
add_library(te_overlap::static ALIAS te_overlap_static)
set_target_properties(te_overlap_static PROPERTIES OUTPUT_NAME te_overlap EXPORT_NAME static)
target_link_options(
  te_overlap_static INTERFACE
  "LINKER:--push-state,--whole-archive,$<TARGET_FILE:te_overlap::static>,--pop-state")

include(cpp/cmake/Install.cmake)

if(TE_OVERLAP_TESTS OR TE_OVERLAP_BENCH)
  if(NOT TARGET te_overlap::te)
    message(FATAL_ERROR "te-overlap: the tests and the benchmark need TE's library, the CUDA "
                        "runtime and NVRTC. Run cpp/fetch-te, or see docs/install.md.")
  endif()
  include(cpp/cmake/OldCublas.cmake)
endif()

if(TE_OVERLAP_TESTS)
  enable_testing()
  foreach(directory tests/c tests/cpp tests/swap)
    if(EXISTS "${PROJECT_SOURCE_DIR}/${directory}/CMakeLists.txt")
      add_subdirectory(${directory})
    endif()
  endforeach()
endif()

if(TE_OVERLAP_BENCH)
  # te-overlap with the benchmark's link model in place of its peers.
  te_overlap_add_crate(mirror te-overlap-bench --no-default-features --features bridge)
  te_overlap_add_library(te_overlap_mirror SHARED "${mirror_ARCHIVE}" ${TE_OVERLAP_SYSTEM_LIBRARIES})
  add_dependencies(te_overlap_mirror mirror_cargo)
  # Only the worker calls these, so nothing else would take them from the archive.
  foreach(name link force plan buffer)
    target_link_options(te_overlap_mirror PRIVATE LINKER:--require-defined=nvte_overlap_mirror_${name})
  endforeach()
  add_subdirectory(bench)
endif()
