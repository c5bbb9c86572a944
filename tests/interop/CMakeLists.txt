# Runs the examples of docs/devices.md. Those that need a GPU report as skipped without one.

function(berth_add_example_test name)
  add_test(NAME examples.${name} COMMAND ${ARGN})
  set_tests_properties(examples.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

berth_add_example_test(choose_device choose_device --device cpu:1)
set_tests_properties(examples.choose_device PROPERTIES
  PASS_REGULAR_EXPRESSION "cpu<0> \\(cpu:1\\) found y = 2 a \\+ -3 b")
berth_add_example_test(choose_device.gpu choose_device --device cuda:0)
berth_mark_quick(examples.choose_device choose_device)
berth_mark_quick(examples.choose_device.gpu choose_device)

if(TARGET berth_cuda)
  set(trainer ${PROJECT_BINARY_DIR}/examples/interop/raw_trainer)
  berth_add_example_test(custom_kernel.gpu custom_kernel)
  berth_add_example_test(raw_trainer.gpu ${trainer})
  berth_add_example_test(raw_trainer.dependencies ${CMAKE_COMMAND}
    -DNVCC=${CMAKE_CUDA_COMPILER} -DREADELF=${CMAKE_READELF} -DROOT=${PROJECT_SOURCE_DIR}
    -DPROGRAM=${trainer} -P ${CMAKE_CURRENT_SOURCE_DIR}/dependencies.cmake)
endif()

if(TARGET berth_simulator)
  # Only the simulated runtime is linked, so the example has to bring every kernel that it needs.
  set(source ${CMAKE_CURRENT_BINARY_DIR}/raw_trainer.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT
    "#include <cuda_runtime.h>\n#include \"${PROJECT_SOURCE_DIR}/examples/interop/raw_trainer.cu\"  // NOLINT\n")
  add_executable(raw_trainer_emulated ${source})
  target_compile_options(raw_trainer_emulated PRIVATE -O0)
  target_link_libraries(raw_trainer_emulated PRIVATE berth_simulator_options
    "$<FILTER:$<TARGET_OBJECTS:berth_simulator_objects>,EXCLUDE,/parts/[a-z_]+\\.cpp>")
  add_dependencies(raw_trainer_emulated berth_simulator_objects)
  berth_add_example_test(raw_trainer.emulated raw_trainer_emulated)
endif()
