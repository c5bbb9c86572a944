find_package(CLI11 2 REQUIRED)
berth_add_programs("" CLI11::CLI11)
foreach(program finetune grpo)
  target_link_libraries(${program} PRIVATE
    $<TARGET_NAME_IF_EXISTS:berth_mpi> $<TARGET_NAME_IF_EXISTS:berth_nccl>)
endforeach()
# Also where the tests build the other programs unoptimized, so that they run vectorised kernels.
target_compile_options(finetune PRIVATE $<$<CONFIG:Release>:-O2>)
if(BERTH_TEST_BATCHES GREATER 0)
  set_target_properties(finetune PROPERTIES UNITY_BUILD ON)
endif()
add_subdirectory(interop)
