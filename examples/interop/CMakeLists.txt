# berth in other people's programs. See docs/devices.md.

if(NOT TARGET berth_cuda)
  return()
endif()

# A build for one GPU gets native code. Otherwise the oldest GPU's code and PTX serve them all,
# since these files are slow to compile.
set(architecture ${BERTH_CUDA_CODE})
list(LENGTH BERTH_CUDA_ARCHITECTURES count)
if(count GREATER 1)
  set(architecture -arch=sm_75)
endif()

add_executable(custom_kernel custom_kernel.cu)
set_target_properties(custom_kernel PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
target_compile_options(custom_kernel PRIVATE ${architecture})
target_link_libraries(custom_kernel PRIVATE berth::prebuilt berth::cuda berth_warnings)

# The line at the top of raw_trainer.cu, with nothing from CMake's targets. -MD lists what it reads.
set(program ${CMAKE_CURRENT_BINARY_DIR}/raw_trainer)
add_custom_command(OUTPUT ${program}
  COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -O2 ${architecture} -I ${PROJECT_SOURCE_DIR}/include
          ${CMAKE_CURRENT_SOURCE_DIR}/raw_trainer.cu -lcublas -o ${program} -MD -MF ${program}.d
  DEPENDS raw_trainer.cu DEPFILE ${program}.d VERBATIM)
add_custom_target(build_raw_trainer ALL DEPENDS ${program})
