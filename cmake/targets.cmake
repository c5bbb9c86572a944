# Defines berth's targets, in its own build and in a user's alike. It is installed with the package.
#
# Reads berth_INCLUDE_DIR, berth_parts_dir (for generated files), and the lists of components
# berth_required and berth_optional. Sets berth_<component>_FOUND and berth_NOT_FOUND_MESSAGE.

# Gives the target berth_NAME, or berth itself, its public name. For a user that is an imported
# target, whose headers raise no warnings, and which their own exported targets may depend on.
function(berth_publish name target)
  if(berth_own_build)
    add_library(berth::${name} ALIAS ${target})
  else()
    add_library(berth::${name} INTERFACE IMPORTED GLOBAL)
    target_link_libraries(berth::${name} INTERFACE ${target})
    target_include_directories(berth::${name} INTERFACE ${berth_INCLUDE_DIR})
  endif()
endfunction()

# Adds to the object library `objects` a generated file that includes `header`.
function(berth_compile_header objects file header)
  file(CONFIGURE OUTPUT ${berth_parts_dir}/${file} CONTENT "#include <berth/${header}>\n")
  if(NOT TARGET ${objects})
    add_library(${objects} OBJECT EXCLUDE_FROM_ALL)
    set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON)
    target_link_libraries(${objects} PUBLIC berth::berth PRIVATE $<TARGET_NAME_IF_EXISTS:berth_warnings>)
  endif()
  target_sources(${objects} PRIVATE ${berth_parts_dir}/${file})
endfunction()

# berth::NAME links `objects`. They register themselves and nothing refers to them, so a static
# library would drop them.
function(berth_publish_objects name objects)
  add_library(berth_${name} INTERFACE)
  target_link_libraries(berth_${name} INTERFACE ${objects} $<TARGET_OBJECTS:${objects}>)
  berth_publish(${name} berth_${name})
endfunction()

set(berth_wanted ${berth_required} ${berth_optional})
if("nccl" IN_LIST berth_wanted OR "cudnn" IN_LIST berth_wanted)
  list(APPEND berth_wanted cuda)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/library.cmake)
if("prebuilt" IN_LIST berth_wanted AND NOT TARGET berth_prebuilt)
  include(${CMAKE_CURRENT_LIST_DIR}/prebuilt.cmake)
endif()
# A project that has enabled CUDA itself need not ask.
if(("cuda" IN_LIST berth_wanted OR CMAKE_CUDA_COMPILER_LOADED) AND NOT TARGET berth_cuda)
  include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
endif()
if("onednn" IN_LIST berth_wanted AND NOT TARGET berth_onednn)
  include(${CMAKE_CURRENT_LIST_DIR}/onednn.cmake)
endif()
if("png" IN_LIST berth_wanted AND NOT TARGET berth_png)
  include(${CMAKE_CURRENT_LIST_DIR}/png.cmake)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/ranks.cmake)
if("cudnn" IN_LIST berth_wanted AND TARGET berth_cuda AND NOT TARGET berth_cudnn)
  include(${CMAKE_CURRENT_LIST_DIR}/cudnn.cmake)
endif()

block(PROPAGATE berth_NOT_FOUND_MESSAGE berth_onednn_FOUND
      berth_prebuilt_FOUND berth_cuda_FOUND berth_mpi_FOUND berth_nccl_FOUND berth_cudnn_FOUND berth_png_FOUND)
  set(needs_blas "OpenBLAS (libopenblas-dev), or another CBLAS named in BERTH_OPENBLAS")
  set(needs_hana "Boost.Hana (libboost-dev), or its folder in BERTH_HANA_INCLUDE")
  set(needs_json "nlohmann/json 3.10 (nlohmann-json3-dev)")
  set(needs_xxhash "xxHash 0.8 (libxxhash-dev), or its folder in BERTH_XXHASH_INCLUDE")
  set(needs_prebuilt "the components blas, hana, json and xxhash")
  set(needs_onednn "oneDNN 2.6 or later (libdnnl-dev), which DNNLROOT can name")
  set(needs_cuda "CUDA 12 or later, with nvcc on the PATH or in CUDACXX")
  set(needs_mpi "MPI (libopenmpi-dev)")
  set(needs_nccl "CUDA and NCCL, which NCCL_HOME can name")
  set(needs_cudnn "CUDA, cuDNN 9 and its front end, which CUDNN_PATH and CUDNN_FRONTEND_PATH can name")
  set(needs_png "libpng (libpng-dev)")
  foreach(name prebuilt onednn cuda mpi nccl cudnn png)
    set(berth_${name}_FOUND FALSE)
    if(TARGET berth_${name})
      set(berth_${name}_FOUND TRUE)
    endif()
  endforeach()
  set(berth_NOT_FOUND_MESSAGE "")
  foreach(name IN LISTS berth_required)
    if(NOT needs_${name})
      string(APPEND berth_NOT_FOUND_MESSAGE
        "berth has no component '${name}'; it has blas, hana, json, xxhash, prebuilt, onednn, cuda, mpi, nccl, cudnn and png.\n")
    elseif(NOT berth_${name}_FOUND)
      string(APPEND berth_NOT_FOUND_MESSAGE "berth's component '${name}' needs ${needs_${name}}.\n")
    endif()
  endforeach()
endblock()
