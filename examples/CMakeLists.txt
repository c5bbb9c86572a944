find_package(CLI11 2 REQUIRED)
add_compile_definitions(BERTH_EXAMPLES_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
berth_add_programs("" CLI11::CLI11)
if(TARGET finetune)
  target_link_libraries(finetune PRIVATE
    $<TARGET_NAME_IF_EXISTS:berth_mpi> $<TARGET_NAME_IF_EXISTS:berth_nccl>)
endif()
