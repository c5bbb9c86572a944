# berth::cudnn: fused attention. It is defined if cuDNN 9 and its header-only front end are found.

find_package(CUDAToolkit QUIET)  # berth::cuda may come from another directory
set(berth_homes ${CUDAToolkit_INCLUDE_DIRS} ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_BIN_DIR}/..
  ENV CUDNN_PATH)
find_path(BERTH_CUDNN_INCLUDE cudnn_graph.h HINTS ${berth_homes} PATH_SUFFIXES include)
find_library(BERTH_CUDNN_LIBRARY NAMES libcudnn.so.9 HINTS ${berth_homes} PATH_SUFFIXES lib)
find_path(BERTH_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h
  HINTS ENV CUDNN_FRONTEND_PATH PATH_SUFFIXES include)
if(NOT BERTH_CUDNN_INCLUDE OR NOT BERTH_CUDNN_LIBRARY)
  message(STATUS "berth: cuDNN 9 was not found, so attention is not fused; CUDNN_PATH can name it")
  return()
elseif(NOT EXISTS "${BERTH_CUDNN_FRONTEND_INCLUDE}/cudnn_frontend.h")
  message(STATUS "berth: cuDNN's front end was not found, so attention is not fused; "
                 "install nvidia-cudnn-frontend with pip --target, and name that in CUDNN_FRONTEND_PATH")
  return()
endif()

berth_compile_header(berth_cudnn_part cuda/cudnn.cpp detail/backend/cuda/cudnn.cuh)
target_include_directories(berth_cudnn_part SYSTEM PRIVATE
  ${BERTH_CUDNN_INCLUDE} ${BERTH_CUDNN_FRONTEND_INCLUDE})
target_link_libraries(berth_cudnn_part PUBLIC ${BERTH_CUDNN_LIBRARY} CUDA::cudart_static)
# The cuDNN part only builds and launches graphs, and the front end is slow to optimize.
target_compile_options(berth_cudnn_part PRIVATE -O0)
# A program links berth::cuda as well.
berth_publish_objects(cudnn berth_cudnn_part)
