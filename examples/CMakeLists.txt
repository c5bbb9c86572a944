find_package(CLI11 2 REQUIRED)
berth_add_programs("" CLI11::CLI11)
foreach(program dpo finetune grpo)
  target_link_libraries(${program} PRIVATE
    $<TARGET_NAME_IF_EXISTS:berth_mpi> $<TARGET_NAME_IF_EXISTS:berth_nccl>)
endforeach()
# Its kernels are in berth::prebuilt, so more would only make the first run wait longer.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
  target_compile_options(finetune PRIVATE $<$<CONFIG:Release>:-O1>)
endif()
add_subdirectory(interop)
