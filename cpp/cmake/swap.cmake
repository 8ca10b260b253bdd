# Builds te-overlap into Transformer Engine's own library. Give TE's CMake, directly or through
# NVTE_CMAKE_EXTRA_ARGS, the argument
#
#   -DCMAKE_PROJECT_transformer_engine_INCLUDE=/path/to/te-overlap/cpp/cmake/swap.cmake
#
# CMake reads this file inside TE's project() command, before the target exists, so the work is
# deferred to the end of TE's CMakeLists.txt. TE's remaining sources keep their flags: adding the
# swap to a finished build compiles none of them again.
include_guard(GLOBAL)
include("${CMAKE_CURRENT_LIST_DIR}/Cargo.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/Layout.cmake")

set(TE_OVERLAP_MODULES overlap CACHE STRING "What te-overlap replaces: overlap,ipcsocket,comm_gemm")

# Each module has the sources of TE's that it replaces, and a directory of cpp/ that goes in. It may
# have a crate, a definition for our sources, modules that it needs and modules that it contains.
set(_te_overlap_modules overlap ipcsocket comm_gemm)

set(_te_overlap_overlap_replaces
    comm_gemm_overlap/comm_gemm_overlap.cpp comm_gemm_overlap/userbuffers/userbuffers-host.cpp
    comm_gemm_overlap/userbuffers/userbuffers.cu comm_gemm_overlap/userbuffers/ipcsocket.cc)
set(_te_overlap_overlap_directory shim)
set(_te_overlap_overlap_crate te-overlap-bridge)
set(_te_overlap_overlap_contains ipcsocket)

set(_te_overlap_ipcsocket_replaces comm_gemm_overlap/userbuffers/ipcsocket.cc)
set(_te_overlap_ipcsocket_directory ipcsocket)
set(_te_overlap_ipcsocket_crate te-overlap-ipcsocket-c)

set(_te_overlap_comm_gemm_replaces comm_gemm/comm_gemm.cpp)
set(_te_overlap_comm_gemm_directory comm_gemm)
set(_te_overlap_comm_gemm_definition TE_OVERLAP_COMM_GEMM)
set(_te_overlap_comm_gemm_needs overlap)

# Before 2.16, TE builds this only when it has cuBLASMp.
set(_te_overlap_optional_sources comm_gemm/comm_gemm.cpp)

function(_te_overlap_chosen_modules result)
  string(REPLACE "," ";" asked "${TE_OVERLAP_MODULES}")
  list(JOIN _te_overlap_modules ", " known)
  if(NOT asked)
    message(FATAL_ERROR "te-overlap: TE_OVERLAP_MODULES is empty. The modules are ${known}.")
  endif()
  list(REMOVE_DUPLICATES asked)
  set(chosen ${asked})
  foreach(module IN LISTS asked)
    if(NOT module IN_LIST _te_overlap_modules)
      message(FATAL_ERROR "te-overlap: there is no module '${module}'. The modules are ${known}.")
    endif()
    foreach(needed IN LISTS _te_overlap_${module}_needs)
      if(NOT needed IN_LIST asked)
        message(FATAL_ERROR "te-overlap: ${module} needs ${needed} in TE_OVERLAP_MODULES too.")
      endif()
    endforeach()
    list(REMOVE_ITEM chosen ${_te_overlap_${module}_contains})
  endforeach()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

function(_te_overlap_remove_sources modules)
  get_target_property(sources transformer_engine SOURCES)
  foreach(module IN LISTS modules)
    foreach(source IN LISTS _te_overlap_${module}_replaces)
      if(NOT source IN_LIST sources AND NOT (source IN_LIST _te_overlap_optional_sources
                                             AND EXISTS "${PROJECT_SOURCE_DIR}/${source}"))
        message(FATAL_ERROR "te-overlap: this tree does not build ${source}, so the ${module} "
                            "module cannot replace it. TE 2.9 to 2.21 are supported.")
      endif()
      list(REMOVE_ITEM sources ${source})
    endforeach()
  endforeach()
  set_property(TARGET transformer_engine PROPERTY SOURCES ${sources})

  list(FILTER sources INCLUDE REGEX "^comm_gemm_overlap/")
  if(sources AND "overlap" IN_LIST modules)
    message(FATAL_ERROR "te-overlap: this tree has overlap sources that te-overlap does not know: "
                        "${sources}. TE 2.9 to 2.21 are supported.")
  endif()
endfunction()

function(_te_overlap_swap)
  if(NOT TARGET transformer_engine)
    message(FATAL_ERROR "te-overlap: this project has no target named transformer_engine.")
  endif()
  _te_overlap_chosen_modules(modules)
  te_overlap_layout(layout "${PROJECT_SOURCE_DIR}/include")
  _te_overlap_remove_sources("${modules}")

  get_filename_component(root "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../.." ABSOLUTE)
  set(includes "${root}/include" "${root}/cpp" "${root}/cpp/shim")
  set(definitions TE_OVERLAP_INSIDE_TE)
  if(layout STREQUAL "B")
    list(APPEND definitions TE_OVERLAP_LAYOUT_B)
  endif()
  set(sources "")
  foreach(module IN LISTS modules)
    file(GLOB own CONFIGURE_DEPENDS "${root}/cpp/${_te_overlap_${module}_directory}/*.cpp")
    list(APPEND sources ${own})
    list(APPEND definitions ${_te_overlap_${module}_definition})
    if(_te_overlap_${module}_crate)
      set(crate te_overlap_${module})
      te_overlap_add_crate(${crate} ${_te_overlap_${module}_crate})
      list(APPEND includes "${${crate}_INCLUDE}")
      add_dependencies(transformer_engine ${crate}_cargo)
      target_link_libraries(transformer_engine PRIVATE "${${crate}_ARCHIVE}"
                                                       ${TE_OVERLAP_SYSTEM_LIBRARIES})
    endif()
  endforeach()
  target_sources(transformer_engine PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES INCLUDE_DIRECTORIES "${includes}"
                                                    COMPILE_DEFINITIONS "${definitions}")
  list(JOIN modules ", " modules)
  message(STATUS "te-overlap: replacing ${modules} (class layout ${layout})")
endfunction()

cmake_language(DEFER CALL _te_overlap_swap)
