# The wheel's programs and libraries. Only scikit-build-core's builds get here; see pyproject.toml.
#
# The parts that need NVIDIA's libraries or MPI become shared libraries, which the programs load if
# they can. So the wheel holds the kernels once, and starts on a machine without those libraries.

add_custom_target(berth_wheel)

# Installs `target` into `folder` of the package, whose depth the run paths follow. It looks for
# libraries in the package, then in NVIDIA's wheels, then where this machine has them.
function(berth_add_to_wheel target folder)
  file(RELATIVE_PATH top /site/berth/${folder} /site)
  set(paths berth/lib nvidia/cu13/lib nvidia/cublas/lib nvidia/cudnn/lib nvidia/nccl/lib)
  list(TRANSFORM paths PREPEND "$ORIGIN/${top}")
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${paths}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} DESTINATION ${folder} COMPONENT wheel)
  add_dependencies(berth_wheel ${target})
endfunction()

# Moves what the targets berth_PART link into libberth_NAME.so, and leaves those targets empty.
function(berth_share_parts name)
  add_library(berth_shared_${name} SHARED)
  set_target_properties(berth_shared_${name} PROPERTIES OUTPUT_NAME berth_${name} LINKER_LANGUAGE CXX)
  foreach(part IN LISTS ARGN)
    if(TARGET berth_${part})
      get_target_property(linked berth_${part} INTERFACE_LINK_LIBRARIES)
      list(GET linked 0 objects)
      target_link_libraries(berth_shared_${name} PRIVATE ${objects})
      set_target_properties(berth_${part} PROPERTIES INTERFACE_LINK_LIBRARIES "")
    endif()
  endforeach()
  berth_add_to_wheel(berth_shared_${name} lib)
  string(TOUPPER ${name} macro)
  target_compile_definitions(berth_part_loader PRIVATE BERTH_LOAD_${macro})
endfunction()

berth_add_to_wheel(berth_loss_module .)

add_library(berth_part_loader OBJECT part_loader.cpp)
target_link_libraries(berth_part_loader PUBLIC berth::berth ${CMAKE_DL_LIBS} PRIVATE berth_warnings)
if(TARGET berth_cuda)
  berth_share_parts(cuda cuda cudnn nccl)
  target_compile_definitions(berth_part_loader PRIVATE BERTH_CUDA_MAJOR="${CUDAToolkit_VERSION_MAJOR}")
  berth_add_to_wheel(berth_gpu_loss_module cuda)
endif()
if(TARGET berth_mpi)
  berth_share_parts(mpi mpi)
endif()

list(REMOVE_ITEM berth_programs dequantize)
foreach(program IN LISTS berth_programs)
  # A part registers itself with the program, whose symbols it must see.
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  target_link_libraries(${program} PRIVATE berth_part_loader)
  berth_add_to_wheel(${program} bin)
endforeach()
