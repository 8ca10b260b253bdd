# The ways in which te-overlap gets in front of TE's code. The cases are in the script `check`.
set(TE_OVERLAP_OTHER_LAYOUT "" CACHE FILEPATH "A libte_overlap.so built for TE's other layout")

add_executable(use_classes use_classes.cpp)
target_link_libraries(use_classes PRIVATE te_overlap::te_overlap te_overlap::te te_overlap_warnings)

# The stand-in project builds these. Here they get compile commands, for clang-tidy and editors.
add_library(swap_sources OBJECT EXCLUDE_FROM_ALL use_sockets.cpp ../../cpp/ipcsocket/ipcsocket.cpp)
target_include_directories(swap_sources PRIVATE stand_in/include)
target_link_libraries(swap_sources PRIVATE te_overlap_warnings)

set(environment
    "BUILD_DIR=${PROJECT_BINARY_DIR}" "TE_DIR=${TE_OVERLAP_TE_DIR}"
    "TE_LIBRARY=${TE_OVERLAP_TE_LIBRARY}" "OTHER_LAYOUT=${TE_OVERLAP_OTHER_LAYOUT}"
    "CARGO_TARGET_DIR=${TE_OVERLAP_CARGO_TARGET_DIR}" "CARGO_PROFILE=${TE_OVERLAP_CARGO_PROFILE}"
    "CMAKE_GENERATOR=${CMAKE_GENERATOR}")

function(add_cases label)
  foreach(case IN LISTS ARGN)
    add_test(NAME swap.${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check" ${case})
    set_tests_properties(swap.${case} PROPERTIES ENVIRONMENT "${environment}" LABELS "${label}"
                                                 SKIP_RETURN_CODE 77 TIMEOUT 900)
  endforeach()
endfunction()

add_cases(swap defines_every_member exports_only_the_interface refuses_the_other_layout)
add_cases("swap;unsanitized" preloading_without_te_is_harmless installed_package subdirectory
          overlap_module ipcsocket_module wrong_trees_are_refused)
