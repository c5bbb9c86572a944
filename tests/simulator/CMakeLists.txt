# The CUDA back end on a simulated runtime, with its kernels emulated. See docs/simulator.md.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR CUDAToolkit_VERSION VERSION_LESS 12.8)
  message(STATUS "berth: the simulator needs x86-64 and CUDA 12.8's headers, so it is left out")
  return()
endif()

# How CUDA code is compiled for the simulator: the shim comes before the toolkit's headers.
add_library(berth_simulator_options INTERFACE)
target_include_directories(berth_simulator_options INTERFACE shim ..)
target_include_directories(berth_simulator_options SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(berth_simulator_options INTERFACE berth::berth berth_warnings)
target_compile_options(berth_simulator_options INTERFACE -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.cpp)
file(GLOB parts CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/berth/backend/cuda/parts/*.cuh)
list(TRANSFORM parts REPLACE "(.+)" "#include \"\\1\"\n")
string(JOIN "" parts "#include <cuda_runtime.h>\n" ${parts})
set(source ${CMAKE_CURRENT_BINARY_DIR}/parts/all.cpp)
file(CONFIGURE OUTPUT ${source} CONTENT "${parts}" @ONLY)
# A card faults on a vector access that is not aligned, and the host would not.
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
berth_add_test(gpu_emulated_sm75 berth_tests_emulated --gpu "--source-file=*/tests/loss/*")
set_tests_properties(gpu_emulated_sm75 PROPERTIES ENVIRONMENT BERTH_CUDA_CAPABILITY=75)

# A process binds its devices once, so each of these cases gets a process of its own.
file(GLOB cases CONFIGURE_DEPENDS *.cpp)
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

# For interop.cpp: NVTX looks up a profiler in the program, and CUDA 13 keeps Thrust in cccl/.
set_target_properties(berth_simulator_tests PROPERTIES ENABLE_EXPORTS ON)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE thrust_folders)
target_include_directories(berth_simulator_tests SYSTEM PRIVATE ${thrust_folders})
if(BERTH_DLPACK_INCLUDE)
  target_compile_definitions(berth_simulator_tests PRIVATE BERTH_TEST_DLPACK)
  berth_add_test(simulator.dlpack berth_simulator_tests "--test-case=DLPack*")
endif()
