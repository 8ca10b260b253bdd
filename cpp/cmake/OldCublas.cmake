# Lets this project's programs that link te_overlap::te start on cuBLAS 13.1: see old_cublas.cpp.
# The definition is in the program itself, as the linker drops a library that the program never calls.
add_library(te_overlap_old_cublas OBJECT "${CMAKE_CURRENT_LIST_DIR}/../compat/old_cublas.cpp")
target_link_libraries(te_overlap::te INTERFACE $<TARGET_OBJECTS:te_overlap_old_cublas>)
add_dependencies(te_overlap::te te_overlap_old_cublas)
target_link_options(te_overlap::te INTERFACE
                    LINKER:--export-dynamic-symbol=cublasLtGroupedMatrixLayoutInit_internal)
