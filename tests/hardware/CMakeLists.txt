# What `tests/run --hardware` needs to rehearse without a card, and the tests of that command.

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
foreach(name architectures command)
  if(Python3_FOUND)
    add_test(NAME hardware.${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py)
  else()
    add_test(NAME hardware.${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: Python 3.10 was not found")
    set_tests_properties(hardware.${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
  endif()
  set_tests_properties(hardware.${name} PROPERTIES TIMEOUT 300)
endforeach()

if(NOT TARGET berth_simulator OR NOT BERTH_BENCHMARKS)
  return()
endif()

# The benchmarks' own objects, on the simulator.
foreach(name losses dequantize load step)
  add_executable(benchmark_${name}_simulated $<TARGET_OBJECTS:benchmark_${name}>)
  set_target_properties(benchmark_${name}_simulated PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(benchmark_${name}_simulated PRIVATE berth_simulator berth::prebuilt)
endforeach()
add_test(NAME hardware.losses
  COMMAND benchmark_losses_simulated --device cuda:0 --shrink 256 --rounds 1)
add_test(NAME hardware.dequantize COMMAND benchmark_dequantize_simulated cuda:0 32)
