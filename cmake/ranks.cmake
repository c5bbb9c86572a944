# berth::mpi and berth::nccl: the transports between ranks. Each is defined if its library is found.

if("mpi" IN_LIST berth_wanted AND NOT TARGET berth_mpi)
  if(berth_own_build)
    set(MPI_CXX_SKIP_MPICXX ON)  # a user's own code may want MPI's C++ bindings
  endif()
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    berth_compile_header(berth_mpi_part ranks/mpi.cpp parallel/mpi.hpp)
    target_link_libraries(berth_mpi_part PUBLIC MPI::MPI_CXX)
    berth_publish_objects(mpi berth_mpi_part)
  else()
    message(STATUS "berth: MPI was not found, so CPU jobs cannot have several ranks")
  endif()
endif()

if("nccl" IN_LIST berth_wanted AND TARGET berth_cuda AND NOT TARGET berth_nccl)
  find_package(CUDAToolkit QUIET)  # berth::cuda may come from another directory
  find_path(BERTH_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_HOME PATH_SUFFIXES include)
  find_library(BERTH_NCCL NAMES nccl libnccl.so.2
    HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_BIN_DIR}/.. ENV NCCL_HOME PATH_SUFFIXES lib)
  if(BERTH_NCCL_INCLUDE AND BERTH_NCCL)
    # The NCCL part has no kernels, so the host compiler builds it. A program links berth::cuda as well.
    berth_compile_header(berth_nccl_part ranks/nccl.cpp parallel/nccl.cuh)
    target_link_libraries(berth_nccl_part PUBLIC ${BERTH_NCCL} CUDA::cudart_static CUDA::cublas)
    target_include_directories(berth_nccl_part SYSTEM PUBLIC ${BERTH_NCCL_INCLUDE})
    berth_publish_objects(nccl berth_nccl_part)
  else()
    message(STATUS "berth: NCCL was not found, so GPU jobs cannot have several ranks; NCCL_HOME can name it")
  endif()
endif()
