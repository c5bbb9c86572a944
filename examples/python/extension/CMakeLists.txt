# berth._loss, the extension module behind berth.torch. It needs no PyTorch.

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
endif()
set(lacking "")
if(NOT Python_FOUND)
  set(lacking "Python 3.10 with its headers (python3-dev)")
elseif(NOT nanobind_FOUND)
  set(lacking "nanobind (pip install nanobind)")
elseif(NOT BERTH_DLPACK_INCLUDE)
  set(lacking "dlpack.h (libdlpack-dev)")
endif()
set(BERTH_PYTHON_MODULE_LACKS "${lacking}" CACHE INTERNAL "")  # for tests/run --hardware
if(lacking AND SKBUILD)
  message(FATAL_ERROR "berth.torch needs ${lacking}")
elseif(lacking)
  message(WARNING "berth.torch is left out, as it needs ${lacking}")
  return()
endif()

add_library(berth_loss_libraries INTERFACE)
target_include_directories(berth_loss_libraries SYSTEM INTERFACE ${BERTH_DLPACK_INCLUDE})
target_link_libraries(berth_loss_libraries INTERFACE berth_prebuilt_training berth_warnings ${CMAKE_DL_LIBS})

# With links to the sources beside the module, PYTHONPATH=<build>/python is all that a test needs.
set(package ${PROJECT_BINARY_DIR}/python/berth)
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/../berth/*)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

nanobind_add_module(berth_loss_module NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp)
set_target_properties(berth_loss_module PROPERTIES
  OUTPUT_NAME _loss LIBRARY_OUTPUT_DIRECTORY ${package})
target_link_libraries(berth_loss_module PRIVATE
  berth_loss_libraries $<TARGET_NAME_IF_EXISTS:berth_onednn> $<TARGET_NAME_IF_EXISTS:berth_cuda>)

# In a wheel, berth_cuda is empty, and the module above has no CUDA. This one is for a PyTorch that
# has: berth.cuda._loss, which needs the wheel's CUDA library although it calls nothing in it.
if(SKBUILD AND TARGET berth_cuda)
  nanobind_add_module(berth_gpu_loss_module NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp)
  set_target_properties(berth_gpu_loss_module PROPERTIES OUTPUT_NAME _loss)
  target_link_libraries(berth_gpu_loss_module PRIVATE
    berth_loss_libraries $<TARGET_NAME_IF_EXISTS:berth_onednn> berth_shared_cuda)
  target_link_options(berth_gpu_loss_module PRIVATE LINKER:--no-as-needed)
endif()
