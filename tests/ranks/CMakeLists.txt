# Jobs of real processes on this machine. What cannot run here is reported as skipped.

if(TARGET berth_mpi AND MPIEXEC_EXECUTABLE)
  execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE launcher ERROR_QUIET)
endif()
if(NOT launcher MATCHES "Open MPI|OpenRTE")
  berth_skip_test(ranks "Open MPI was not found")
  return()
endif()

# adoption.cpp includes mpi.hpp, so the workers need no berth::mpi.
add_library(berth_rank_objects OBJECT worker.cpp adoption.cpp sharded_model.cpp)
target_link_libraries(berth_rank_objects PUBLIC berth_test_options berth::prebuilt MPI::MPI_CXX)
add_executable(berth_rank_worker real_gpus.cpp)
target_link_libraries(berth_rank_worker PRIVATE
  berth_rank_objects $<TARGET_NAME_IF_EXISTS:berth_cuda> $<TARGET_NAME_IF_EXISTS:berth_nccl>)

add_executable(berth_rank_tests jobs.cpp)
target_link_libraries(berth_rank_tests PRIVATE berth_test_main $<TARGET_NAME_IF_EXISTS:berth_cuda>)
target_compile_definitions(berth_rank_tests PRIVATE BERTH_MPIRUN="${MPIEXEC_EXECUTABLE}")

# Tells the tests where a program is.
function(berth_rank_program macro target)
  target_compile_definitions(berth_rank_tests PRIVATE ${macro}="$<TARGET_FILE:${target}>")
  add_dependencies(berth_rank_tests ${target})
endfunction()

berth_rank_program(BERTH_WORKER berth_rank_worker)
berth_add_test(ranks berth_rank_tests "--source-file=*/jobs.cpp")
# Its deadlines are short, so other tests must not starve its ranks.
set_tests_properties(ranks PROPERTIES PROCESSORS 2)
add_executable(berth_rank_losses split_loss.cpp)
target_link_libraries(berth_rank_losses PRIVATE berth_test_main berth::mpi)
berth_rank_program(BERTH_RANK_LOSSES berth_rank_losses)
if(TARGET finetune)
  target_sources(berth_rank_tests PRIVATE distill.cpp finetune.cpp grpo.cpp sharding.cpp whisper.cpp)
  berth_rank_program(BERTH_FINETUNE finetune)
  berth_rank_program(BERTH_DISTILL distill)
  berth_rank_program(BERTH_DPO dpo)
  berth_rank_program(BERTH_WHISPER whisper)
  berth_rank_program(BERTH_GRPO grpo)
  berth_add_test(ranks.finetune berth_rank_tests "--source-file=*/finetune.cpp")
  berth_add_test(ranks.sharding berth_rank_tests "--source-file=*/sharding.cpp")
  berth_add_test(ranks.distill berth_rank_tests "--source-file=*/distill.cpp")
  berth_add_test(ranks.whisper berth_rank_tests "--source-file=*/whisper.cpp")
  berth_add_test(ranks.grpo berth_rank_tests "--source-file=*/grpo.cpp")
endif()

if(NOT TARGET berth_nccl)
  berth_skip_test(ranks.gpu "NCCL was not found")
  return()
endif()

target_compile_definitions(berth_rank_tests PRIVATE BERTH_HAS_NCCL)
target_sources(berth_rank_worker PRIVATE nccl_adoption.cpp)
target_compile_definitions(berth_rank_worker PRIVATE BERTH_HAS_NCCL)
berth_add_test(ranks.gpu berth_rank_tests --gpu "--source-file=*/jobs.cpp")
if(TARGET finetune)
  berth_add_test(ranks.gpu_sharding berth_rank_tests --gpu "--source-file=*/sharding.cpp")
endif()
find_program(BERTH_TORCHRUN torchrun)
if(TARGET finetune AND BERTH_TORCHRUN)
  target_compile_definitions(berth_rank_tests PRIVATE BERTH_TORCHRUN="${BERTH_TORCHRUN}")
  berth_add_test(ranks.torchrun berth_rank_tests --gpu "--source-file=*/finetune.cpp")
else()
  berth_skip_test(ranks.torchrun "it needs torchrun and finetune")
endif()

# berth::nccl is built by the host compiler, but a program may include the header in a .cu file.
add_library(berth_nccl_by_nvcc OBJECT by_nvcc.cu)
set_target_properties(berth_nccl_by_nvcc PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20)
target_include_directories(berth_nccl_by_nvcc SYSTEM PRIVATE ${BERTH_NCCL_INCLUDE})
target_link_libraries(berth_nccl_by_nvcc PRIVATE berth::berth berth_warnings)

if(TARGET berth_simulator)
  # nccl_adoption.cpp includes nccl.cuh, so this takes the place of berth::nccl.
  add_library(berth_simulated_nccl OBJECT simulated_nccl.cpp simulated_bootstrap.cpp nccl_adoption.cpp)
  target_include_directories(berth_simulated_nccl SYSTEM PRIVATE ${BERTH_NCCL_INCLUDE})
  target_link_libraries(berth_simulated_nccl PRIVATE berth_simulator_options berth_test_options berth::prebuilt)
  add_executable(berth_rank_worker_simulated)
  target_link_libraries(berth_rank_worker_simulated PRIVATE
    berth_rank_objects berth_simulated_nccl berth_simulator)
  berth_rank_program(BERTH_SIMULATED_WORKER berth_rank_worker_simulated)
  # The same rendezvous twice: over loopback, and through a router where namespaces can be made.
  target_sources(berth_rank_tests PRIVATE rendezvous.cpp routed.cpp)
  berth_add_test(ranks.rendezvous berth_rank_tests "--source-file=*/rendezvous.cpp")
  berth_add_test(ranks.routed ${CMAKE_CURRENT_SOURCE_DIR}/network.sh
    $<TARGET_FILE:berth_rank_tests> "--source-file=*/rendezvous.cpp,*/routed.cpp")
  if(TARGET finetune)
    add_executable(finetune_simulated_ranks $<TARGET_OBJECTS:finetune>)
    target_link_libraries(finetune_simulated_ranks PRIVATE
      example_common berth_simulated_nccl berth_simulator berth::prebuilt berth::mpi)
    berth_rank_program(BERTH_SIMULATED_FINETUNE finetune_simulated_ranks)
  endif()
endif()
