find_package(CLI11 2 REQUIRED)
# Global, because the tests link finetune's objects again.
find_package(tomlplusplus 3 REQUIRED GLOBAL)
berth_add_programs("" CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:berth_png>)
target_link_libraries(finetune PRIVATE tomlplusplus::tomlplusplus)
foreach(program dpo finetune grpo)
  target_link_libraries(${program} PRIVATE
    $<TARGET_NAME_IF_EXISTS:berth_mpi> $<TARGET_NAME_IF_EXISTS:berth_nccl>)
endforeach()
# Their kernels are in berth::prebuilt, so more would only make the first run wait longer.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
  foreach(program finetune generate grpo)
    target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endif()
add_subdirectory(interop)
