# What berth's own examples, benchmarks and tests share. None of it reaches a user's targets.

add_library(berth_warnings INTERFACE)
set(warnings -Wall -Wextra -Wconversion -Wshadow)
list(JOIN warnings "," nvcc_host_warnings)
# -Wpedantic objects to the line markers in nvcc's own output.
target_compile_options(berth_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:${warnings};-Wpedantic>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${nvcc_host_warnings}>")
if(BERTH_WERROR)
  target_compile_options(berth_warnings INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror>
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings;-Xcompiler=-Werror>")
endif()

find_path(BERTH_DLPACK_INCLUDE dlpack/dlpack.h)
if(NOT BERTH_DLPACK_INCLUDE)
  message(STATUS "berth: dlpack.h was not found, so the DLPack tests and example are left out")
endif()

# Builds a program from each NAME.cpp in this folder, and from each subfolder NAME with .cpp files.
# Its target is NAME after `prefix`. The remaining arguments are libraries to link.
function(berth_add_programs prefix)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp */*.cpp)
  list(FILTER sources EXCLUDE REGEX "^(common|interop)/")  # these are built otherwise
  foreach(source IN LISTS sources)
    string(REGEX REPLACE "(/.*|\\.cpp)$" "" name ${source})
    if(NOT TARGET ${prefix}${name})
      add_executable(${prefix}${name})
      set_target_properties(${prefix}${name} PROPERTIES OUTPUT_NAME ${name})
      target_link_libraries(${prefix}${name} PRIVATE
        $<IF:$<STREQUAL:${name},finetune>,berth_prebuilt_training,berth::prebuilt>
        $<TARGET_NAME_IF_EXISTS:berth_onednn> $<TARGET_NAME_IF_EXISTS:berth_cuda> $<TARGET_NAME_IF_EXISTS:berth_cudnn>
        berth_warnings ${ARGN})
    endif()
    target_sources(${prefix}${name} PRIVATE ${source})
  endforeach()
endfunction()
