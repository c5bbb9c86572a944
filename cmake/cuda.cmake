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
find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND)
  message(STATUS "berth: no CUDA toolkit of version 12 or later was found, so only the CPU parts are built")
  return()
endif()

# Machine code for each generation that this nvcc knows, and PTX for the others. That PTX is sm_90's
# or later, since the single-read loss needs clusters; sm_120's would not run on sm_110.
block()
  set(newest "100;120-real")
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    set(newest 90-virtual)
  endif()
  set(BERTH_CUDA_ARCHITECTURES "75-real;80-real;90a-real;${newest}" CACHE STRING
      "The GPUs that berth::cuda is for, written as in CMAKE_CUDA_ARCHITECTURES")
endblock()

# CMake 3.25.1 does not know that nvcc has C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20 CACHE INTERNAL "")
endif()

block()
  # Nor does it know the architecture 90a, so the flags are spelled out.
  set(code "")
  foreach(architecture IN LISTS BERTH_CUDA_ARCHITECTURES)
    if(NOT architecture MATCHES "^([0-9]+[a-z]?)(-real|-virtual)?$")
      message(FATAL_ERROR "BERTH_CUDA_ARCHITECTURES: write 80, 80-real or 80-virtual, not '${architecture}'")
    endif()
    set(number ${CMAKE_MATCH_1})
    if(NOT "${CMAKE_MATCH_2}" STREQUAL "-virtual")
      list(APPEND code -gencode=arch=compute_${number},code=sm_${number})
    endif()
    if(NOT "${CMAKE_MATCH_2}" STREQUAL "-real")
      list(APPEND code -gencode=arch=compute_${number},code=compute_${number})
    endif()
  endforeach()
  set(BERTH_CUDA_CODE ${code} CACHE INTERNAL "")

  file(GLOB parts CONFIGURE_DEPENDS ${berth_INCLUDE_DIR}/berth/detail/backend/cuda/parts/*.cuh)
  foreach(part IN LISTS parts)
    cmake_path(GET part STEM name)
    berth_compile_header(berth_cuda_parts cuda/${name}.cu detail/backend/cuda/parts/${name}.cuh)
  endforeach()
endblock()
set_target_properties(berth_cuda_parts PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
target_compile_options(berth_cuda_parts PRIVATE ${BERTH_CUDA_CODE})
# Never libcuda: a program that is linked to it does not start where there is no driver.
target_link_libraries(berth_cuda_parts PUBLIC CUDA::cudart_static CUDA::cublas)
berth_publish_objects(cuda berth_cuda_parts)
