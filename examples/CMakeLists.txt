find_package(CLI11 2 REQUIRED)
berth_add_programs("" CLI11::CLI11)
foreach(program finetune grpo)
  target_link_libraries(${program} PRIVATE
    $<TARGET_NAME_IF_EXISTS:berth_mpi> $<TARGET_NAME_IF_EXISTS:berth_nccl>)
endforeach()
add_subdirectory(interop)
