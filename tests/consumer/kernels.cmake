# The lightly optimized files among OBJECTS define no hot loop. The linker keeps one copy of each,
# and might choose theirs.
cmake_minimum_required(VERSION 3.25)

set(loops "run_with_avx|host_gemm")
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} --defined-only ${object} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "[^ \n]*(${loops})[^\n]*" loop "${symbols}")
  if(object MATCHES "/prebuilt/(core|layers|decoding)\\.cpp")
    if(NOT loop)
      message(SEND_ERROR "${object} has none of ${loops}, which must have other names now")
    endif()
  elseif(loop)
    message(SEND_ERROR "${object} defines ${loop}; launch kernels from an .inl file of nn/ or ops/")
  endif()
endforeach()
