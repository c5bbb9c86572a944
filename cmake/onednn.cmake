# berth::onednn: GEMM on CPUs. It is defined if oneDNN 2.6 or later is found.

# Debian's CMake package for oneDNN fails without OpenCL's headers, which nothing here needs.
find_path(BERTH_ONEDNN_INCLUDE oneapi/dnnl/dnnl.hpp HINTS ENV DNNLROOT PATH_SUFFIXES include)
find_library(BERTH_ONEDNN_LIBRARY dnnl HINTS ENV DNNLROOT PATH_SUFFIXES lib)
if(NOT BERTH_ONEDNN_INCLUDE OR NOT BERTH_ONEDNN_LIBRARY)
  message(STATUS "berth: oneDNN was not found, so CPUs multiply in float32 by OpenBLAS; DNNLROOT can name it")
  return()
endif()

berth_compile_header(berth_onednn_part onednn.cpp onednn.hpp)
target_include_directories(berth_onednn_part SYSTEM PRIVATE ${BERTH_ONEDNN_INCLUDE})
target_link_libraries(berth_onednn_part PUBLIC ${BERTH_ONEDNN_LIBRARY} ${CMAKE_DL_LIBS})
berth_publish_objects(onednn berth_onednn_part)
