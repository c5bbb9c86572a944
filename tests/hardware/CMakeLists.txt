# What `tests/run --hardware` needs for a dry run without a GPU, and the tests of that command.

foreach(name architectures command)
  berth_add_python_test(hardware.${name} test_${name}.py)
endforeach()

if(NOT TARGET berth_simulator OR NOT BERTH_BENCHMARKS)
  return()
endif()

# The benchmarks' own objects, on the simulator.
foreach(name losses dequantize load step generate decoding experts operations)
  add_executable(benchmark_${name}_simulated $<TARGET_OBJECTS:benchmark_${name}>)
  set_target_properties(benchmark_${name}_simulated PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(benchmark_${name}_simulated PRIVATE berth_simulator berth::prebuilt)
endforeach()
add_test(NAME hardware.losses
  COMMAND benchmark_losses_simulated --device cuda:0 --shrink 256 --rounds 1)
add_test(NAME hardware.dequantize COMMAND benchmark_dequantize_simulated cuda:0 32)
add_test(NAME hardware.decoding
  COMMAND benchmark_decoding_simulated --device cuda:0 --shrink 64 --rounds 1)
