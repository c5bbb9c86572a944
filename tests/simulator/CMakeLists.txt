# The CUDA back end on a simulated runtime, with its kernels emulated. See docs/testing.md.

if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR CUDAToolkit_VERSION VERSION_LESS 12.8)
  foreach(name gpu_emulated gpu_emulated_sm75 gpu_emulated_hopper simulator)
    berth_skip_test(${name} "the simulator needs x86-64 and the headers of CUDA 12.8")
  endforeach()
  return()
endif()

# How CUDA code is compiled for the simulator: the shim comes before the toolkit's headers.
add_library(berth_simulator_options INTERFACE)
target_include_directories(berth_simulator_options INTERFACE shim ..)
target_include_directories(berth_simulator_options SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(berth_simulator_options INTERFACE berth::berth berth_warnings)
target_compile_options(berth_simulator_options INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/berth/detail/backend/cuda/parts/*.cuh)
list(TRANSFORM parts REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" parts "#include <cuda_runtime.h>\n" ${parts})
set(source ${CMAKE_CURRENT_BINARY_DIR}/parts/all.cpp)
file(CONFIGURE OUTPUT ${source} CONTENT "${parts}" @ONLY)
# A GPU faults on a vector access that is not aligned, and the host would not.
set_source_files_properties(${source} PROPERTIES
  COMPILE_OPTIONS "-fsanitize=alignment;-fsanitize-undefined-trap-on-error")
list(APPEND sources ${source})
add_library(berth_simulator_objects OBJECT ${sources})
target_link_libraries(berth_simulator_objects PRIVATE berth_simulator_options)
target_compile_options(berth_simulator_objects PRIVATE -O1)

# Link this in place of berth::cuda.
add_library(berth_simulator INTERFACE)
target_link_libraries(berth_simulator INTERFACE berth::berth $<TARGET_OBJECTS:berth_simulator_objects>)
target_include_directories(berth_simulator INTERFACE ..)
add_dependencies(berth_simulator berth_simulator_objects)

add_executable(berth_tests_emulated)
target_link_libraries(berth_tests_emulated PRIVATE berth_test_objects berth_test_main berth_simulator)
berth_add_test(gpu_emulated berth_tests_emulated --gpu)

# Runs berth_tests_emulated with the remaining arguments, on the `architecture` of simulator::present_gpus.
function(berth_add_emulated name architecture)
  berth_add_test(${name} berth_tests_emulated --gpu ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT BERTH_SIMULATOR_CARDS=${architecture})
endfunction()

berth_add_emulated(gpu_emulated_sm75 75 "--source-file=*/tests/loss/*")
berth_add_emulated(gpu_emulated_hopper 90a "--source-file=*/tests/loss/*")
foreach(architecture 75 90 90a)
  berth_add_emulated(gpu_emulated.no_waits_on_sm${architecture} ${architecture} --no-skip "--test-case=no loss waits*")
endforeach()
add_test(NAME simulator.a_test_that_cannot_run_exits_as_skipped COMMAND sh -c [["$@"; test $? = 77]] sh
  $<TARGET_FILE:berth_tests_emulated> --gpu --no-skip "--test-case=more than 2^31 logits*")

# The examples' own objects, on simulated GPUs.
foreach(program distill finetune generate grpo)
  if(TARGET ${program})
    add_executable(${program}_simulated $<TARGET_OBJECTS:${program}>)
    target_link_libraries(${program}_simulated PRIVATE example_common berth_simulator berth::prebuilt)
  endif()
endforeach()
if(TARGET grpo)
  add_executable(berth_simulated_program_tests programs/distill.cpp programs/grpo.cpp)
  target_link_libraries(berth_simulated_program_tests PRIVATE berth_test_main)
  target_compile_definitions(berth_simulated_program_tests PRIVATE
    BERTH_SIMULATED_DISTILL="$<TARGET_FILE:distill_simulated>"
    BERTH_SIMULATED_GRPO="$<TARGET_FILE:grpo_simulated>")
  add_dependencies(berth_simulated_program_tests distill_simulated grpo_simulated)
  berth_add_test(simulator.distill berth_simulated_program_tests "--source-file=*/distill.cpp")
  berth_add_test(simulator.grpo berth_simulated_program_tests "--source-file=*/grpo.cpp")
endif()

# A process binds its devices once, so each of these cases gets a process of its own.
file(GLOB cases CONFIGURE_DEPENDS *.cpp)
berth_drop_image_tests(cases)
if(NOT BERTH_DLPACK_INCLUDE)
  list(FILTER cases EXCLUDE REGEX "/borrowed_loss\\.cpp$")
endif()
add_executable(berth_simulator_tests ${cases})
target_link_libraries(berth_simulator_tests PRIVATE
  berth_test_main berth_simulator_options berth_simulator)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cases})
foreach(source IN LISTS cases)
  file(STRINGS ${source} lines REGEX "^TEST_CASE\\(")
  foreach(line IN LISTS lines)
    string(REGEX REPLACE "^[^\"]*\"([^\"]*)\".*" "\\1" name "${line}")
    string(MAKE_C_IDENTIFIER "${name}" identifier)
    berth_add_test(simulator.${identifier} berth_simulator_tests "--test-case=${name}")
  endforeach()
endforeach()

include(mutants.cmake)
target_include_directories(berth_simulator_tests SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# For interop.cpp: NVTX looks up a profiler in the program, and CUDA 13 keeps Thrust in cccl/.
set_target_properties(berth_simulator_tests PROPERTIES ENABLE_EXPORTS ON)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE thrust_folders)
target_include_directories(berth_simulator_tests SYSTEM PRIVATE ${thrust_folders})
if(BERTH_DLPACK_INCLUDE)
  target_compile_definitions(berth_simulator_tests PRIVATE BERTH_TEST_DLPACK)
  berth_add_test(simulator.dlpack berth_simulator_tests "--test-case=DLPack*")
else()
  berth_skip_test(simulator.dlpack "dlpack.h was not found")
endif()
