# berth::cuda: the CUDA back end, compiled once a build. It is not defined if there is no nvcc.

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(BERTH_NVCC nvcc PATHS /usr/local/cuda/bin)
  if(NOT BERTH_NVCC)
    message(STATUS "berth: nvcc was not found, so only the CPU parts are built")
    return()
  endif()
  set(CMAKE_CUDA_COMPILER ${BERTH_NVCC} CACHE FILEPATH "The CUDA compiler" FORCE)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

# CMake 3.25.1 does not know that nvcc has C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endif()

# Nor does it know the architecture 90a, so the flags are spelled out.
set(BERTH_CUDA_CODE "" CACHE INTERNAL "")
foreach(architecture IN LISTS BERTH_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
    message(FATAL_ERROR "BERTH_CUDA_ARCHITECTURES: write 80, 80-real or 80-virtual, not '${architecture}'")
  endif()
  set(number ${CMAKE_MATCH_1})
  if(NOT "${CMAKE_MATCH_2}" STREQUAL "-virtual")
    set(BERTH_CUDA_CODE ${BERTH_CUDA_CODE} -gencode=arch=compute_${number},code=sm_${number} CACHE INTERNAL "")
  endif()
  if(NOT "${CMAKE_MATCH_2}" STREQUAL "-real")
    set(BERTH_CUDA_CODE ${BERTH_CUDA_CODE} -gencode=arch=compute_${number},code=compute_${number} CACHE INTERNAL "")
  endif()
endforeach()

add_library(berth_cuda_parts OBJECT EXCLUDE_FROM_ALL)
file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/berth/backend/cuda/parts/*.cuh)
foreach(part IN LISTS parts)
  cmake_path(GET part STEM name)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/cuda/${name}.cu
       CONTENT "#include <berth/backend/cuda/parts/${name}.cuh>\n")
  target_sources(berth_cuda_parts PRIVATE ${PROJECT_BINARY_DIR}/cuda/${name}.cu)
endforeach()
set_target_properties(berth_cuda_parts PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 POSITION_INDEPENDENT_CODE ON)
target_compile_options(berth_cuda_parts PRIVATE ${BERTH_CUDA_CODE})
# Never libcuda: a program that is linked to it does not start where there is no driver.
target_link_libraries(berth_cuda_parts PUBLIC berth::berth CUDA::cudart_static CUDA::cublas)

# The parts register themselves and nothing refers to them, so a static library would drop them.
add_library(berth_cuda INTERFACE)
add_library(berth::cuda ALIAS berth_cuda)
target_link_libraries(berth_cuda INTERFACE berth_cuda_parts $<TARGET_OBJECTS:berth_cuda_parts>)
