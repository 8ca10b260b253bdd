# The plain C entry, from a C program that has te-overlap and nothing of TE's or CUDA's.
enable_language(C)
find_package(Threads REQUIRED)

add_executable(matmul_test matmul_test.c ranks.c)
set_target_properties(matmul_test PROPERTIES C_STANDARD 11)
target_compile_options(matmul_test PRIVATE -pedantic)
target_include_directories(matmul_test PRIVATE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(matmul_test PRIVATE $<TARGET_FILE:te_overlap> te_overlap_warnings
                                          Threads::Threads ${CMAKE_DL_LIBS})
set_property(TARGET matmul_test PROPERTY BUILD_RPATH $<TARGET_FILE_DIR:te_overlap>)
add_dependencies(matmul_test te_overlap)

add_test(NAME c.matmul COMMAND matmul_test)
set_tests_properties(c.matmul PROPERTIES TIMEOUT 300 ENVIRONMENT LD_BIND_NOW=1)
