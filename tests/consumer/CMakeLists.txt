# berth as other projects use it: packaged, and header by header.

string(REGEX REPLACE "-O[123]" -O0 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")  # quicker

foreach(way install archive fetch one_line components)
  add_test(NAME consumer.${way} COMMAND ${CMAKE_COMMAND} -DWAY=${way} -DSOURCE=${PROJECT_SOURCE_DIR}
    -DVERSION=${PROJECT_VERSION} -DCXX=${CMAKE_CXX_COMPILER} -DGENERATOR=${CMAKE_GENERATOR}
    -DNVCC=$<$<TARGET_EXISTS:berth_cuda>:${CMAKE_CUDA_COMPILER}> -DMPI=$<TARGET_EXISTS:berth_mpi>
    -DONEDNN=$<TARGET_EXISTS:berth_onednn>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/consume.cmake)
  set_tests_properties(consumer.${way} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endforeach()

find_program(BERTH_CLANG NAMES clang++-19 clang++)
foreach(check layers public alone)
  add_test(NAME headers.${check} COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR}
    -DCLANG=${BERTH_CLANG} "-DINCLUDES=$<TARGET_PROPERTY:berth_first_objects,INCLUDE_DIRECTORIES>"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/${check}.cmake)
  set_tests_properties(headers.${check} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped: ")
endforeach()

add_test(NAME headers.kernels COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
  "-DOBJECTS=$<TARGET_OBJECTS:berth_prebuilt>;$<TARGET_OBJECTS:berth_prebuilt_training>;$<$<TARGET_EXISTS:finetune>:$<TARGET_OBJECTS:finetune>;$<TARGET_OBJECTS:example_common>>"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cmake)

# Two libraries that hide their symbols, and a program that passes tensors between them. Each
# library has every header, so a definition that is not inline fails the link of both into one.
file(CONFIGURE OUTPUT every_header.hpp CONTENT "${berth_every_header}")

foreach(side first second)
  add_library(berth_${side}_objects OBJECT shared/${side}.cpp)
  target_link_libraries(berth_${side}_objects PUBLIC berth_test_options)
  target_include_directories(berth_${side}_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  set_target_properties(berth_${side}_objects PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  add_library(berth_${side} SHARED)
  target_link_libraries(berth_${side} PRIVATE berth_${side}_objects)
endforeach()
add_library(berth_sharing_main OBJECT shared/main.cpp)
target_link_libraries(berth_sharing_main PUBLIC berth_test_options)
set_target_properties(berth_sharing_main PROPERTIES CXX_VISIBILITY_PRESET hidden)

function(berth_add_sharing_test name)
  add_executable(berth_${name})
  target_link_libraries(berth_${name} PRIVATE berth_sharing_main ${ARGN})
  add_test(NAME headers.${name} COMMAND berth_${name})
endfunction()

berth_add_sharing_test(two_libraries berth_first berth_second)
berth_add_sharing_test(two_files berth_first_objects berth_second_objects)

add_library(berth_second_prebuilt SHARED shared/second_prebuilt.cpp)
target_link_libraries(berth_second_prebuilt PRIVATE berth_test_options berth::prebuilt)
set_target_properties(berth_second_prebuilt PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
berth_add_sharing_test(one_library_prebuilt berth_first berth_second_prebuilt)

if(TARGET berth_cuda)
  add_library(berth_second_by_nvcc OBJECT shared/second.cu)
  set_target_properties(berth_second_by_nvcc PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
  target_link_libraries(berth_second_by_nvcc PRIVATE berth::berth berth_warnings)
  berth_add_sharing_test(cpp_and_cu berth_first_objects berth_second_by_nvcc)
endif()
