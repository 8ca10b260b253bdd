# Tells the two layouts of TE's overlap classes apart.

# Sets `result` to A (TE 2.9 to 2.16) or B (2.17 and later), from the header under `include_dir`.
function(te_overlap_layout result include_dir)
  set(header "${include_dir}/transformer_engine/comm_gemm_overlap.h")
  if(NOT EXISTS "${header}")
    message(FATAL_ERROR "te-overlap: this is not Transformer Engine: there is no ${header}.")
  endif()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
  file(READ "${header}" text)
  if(NOT text MATCHES "virtual void copy_into_buffer")
    message(FATAL_ERROR "te-overlap: Transformer Engine 2.9 or later is needed; "
                        "${header} is from an older one.")
  elseif(text MATCHES "_with_cublasmp")
    set(${result} B PARENT_SCOPE)
  else()
    set(${result} A PARENT_SCOPE)
  endif()
endfunction()
