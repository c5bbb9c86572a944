# Fails if the raw trainer reads a header of, or links to, CBLAS, nlohmann/json or Boost.

execute_process(COMMAND ${NVCC} -std=c++20 -M -I include examples/interop/raw_trainer.cu
  WORKING_DIRECTORY ${ROOT} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND ${READELF} --wide --dynamic --dyn-syms ${PROGRAM}
  OUTPUT_VARIABLE linked COMMAND_ERROR_IS_FATAL ANY)

if(NOT headers MATCHES "berth/loss/detail/fused.hpp" OR NOT linked MATCHES "libcublas")
  message(FATAL_ERROR "nvcc -M or readelf did not list what the trainer certainly uses")
endif()
if(headers MATCHES "[^ ]*(/cblas[^ /]*\\.h|/nlohmann/|/boost/)[^ ]*")
  message(FATAL_ERROR "the raw trainer includes ${CMAKE_MATCH_0}")
endif()
if(linked MATCHES "cblas_[a-z]+|lib(open|c)?blas[^]]*")
  message(FATAL_ERROR "the raw trainer links to ${CMAKE_MATCH_0}")
endif()
