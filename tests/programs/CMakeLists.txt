# These run the built examples, as a user would.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
berth_drop_image_tests(sources)
set(units ${sources})
if(BERTH_TEST_BATCHES GREATER 0)
  berth_batch_sources(units 1 ${sources})
endif()
add_executable(berth_program_tests ${units})
target_link_libraries(berth_program_tests PRIVATE berth_test_main $<TARGET_NAME_IF_EXISTS:berth_cuda>)
target_compile_definitions(berth_program_tests PRIVATE
  BERTH_EXAMPLES_BUILD_DIR="${PROJECT_BINARY_DIR}/examples")
get_directory_property(examples DIRECTORY ${PROJECT_SOURCE_DIR}/examples BUILDSYSTEM_TARGETS)
add_dependencies(berth_program_tests ${examples})

# The stock finetune, linked with a family from outside the library as BERTH_FAMILIES does it.
add_executable(finetune_with_olmo2 $<TARGET_OBJECTS:finetune> ../docs/outside/olmo2.cpp)
target_link_libraries(finetune_with_olmo2 PRIVATE $<GENEX_EVAL:$<TARGET_PROPERTY:finetune,LINK_LIBRARIES>>)
target_compile_options(finetune_with_olmo2 PRIVATE -O0)
target_compile_definitions(berth_program_tests PRIVATE BERTH_FINETUNE_WITH_OLMO2="$<TARGET_FILE:finetune_with_olmo2>")
add_dependencies(berth_program_tests finetune_with_olmo2)

foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  berth_add_test(programs.${name} berth_program_tests "--source-file=*/${source}")
endforeach()
berth_add_test(programs.gpu berth_program_tests --gpu "--source-file-exclude=*/offload.cpp")
berth_add_test(offload.gpu berth_program_tests --gpu "--source-file=*/offload.cpp")

if(BERTH_INSTALL)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  add_test(NAME programs.install COMMAND sh -c [[rm -rf "$2" && "$0" --install "$1" --component programs --prefix "$2" && "$2/bin/plan" --version]]
    ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${prefix})
  set_tests_properties(programs.install PROPERTIES PASS_REGULAR_EXPRESSION "berth ${PROJECT_VERSION}\n.*built with: OpenBLAS")
endif()
