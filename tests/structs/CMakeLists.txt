# Runs the real compilers on the files in diagnostics/. The files beside this one are in the suite.
set(compilers host)
set(host ${CMAKE_CXX_COMPILER} -std=c++20 -DBERTH_PREBUILT ${berth_include_flags} -fsyntax-only)
if(TARGET berth_cuda)
  list(APPEND compilers nvcc)
  set(nvcc ${CMAKE_CUDA_COMPILER} -std=c++20 -DBERTH_PREBUILT ${berth_include_flags} -x cu)
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND nvcc -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  # Both nvcc's own front end and its host compiler must come to the same answers.
  add_test(NAME structs.nvcc.contents
           COMMAND ${nvcc} -c -o contents.o ${CMAKE_CURRENT_SOURCE_DIR}/contents.cpp)
  list(APPEND nvcc -c -o diagnostics.o)  # the warnings are the host compiler's
endif()

foreach(compiler IN LISTS compilers)
  foreach(name refused doubted)
    string(COMPARE EQUAL ${name} doubted compiles)
    add_test(NAME structs.${compiler}.${name} COMMAND ${CMAKE_COMMAND} "-DCOMMAND=${${compiler}}"
      -DFILE=${CMAKE_CURRENT_SOURCE_DIR}/diagnostics/${name}.cpp -DCOMPILES=${compiles}
      -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  endforeach()
endforeach()
