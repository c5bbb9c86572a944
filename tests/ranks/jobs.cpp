// Jobs of real processes, each of which is worker.cpp.
#include <berth/parallel/detail/rendezvous.hpp>
#include <berth/parallel/transport.hpp>
#include <berth/tensor/binding.hpp>

#include <unistd.h>

#include <ranks/job.hpp>

using namespace testing;

namespace {

std::string on_cpus(const char* scenario) {
  return text(shell_word(BERTH_WORKER), " ", scenario, " cpu:0,cpu:1");
}

}  // namespace

TEST_CASE("with one rank, collectives and the reducer change nothing") {
  job(on_cpus("all")).check_passed(1);
}

TEST_CASE("collectives and the reducer are exact over MPI") {
  for (const int ranks : {2, 3}) job(mpirun(ranks) + on_cpus("all")).check_passed(ranks);
}

TEST_CASE("MPI ranks on one machine have no socket beyond loopback") {
  job(mpirun(2) + "env -u OMPI_MCA_btl " + on_cpus("loopback")).check_passed(2);
}

TEST_CASE("split losses and the sharded optimizer's memory hold on 2 and 3 and 8 ranks") {
  for (const int ranks : {2, 3, 8}) {
    const job run(mpirun(ranks) + shell_word(BERTH_RANK_LOSSES));
    INFO(run.output);
    CHECK((run.status == 0 && run.says("5 passed")));
  }
}

TEST_CASE("a bucket is summed while the backward pass goes on and the host does not wait") {
  const scratch_folder folder;
  job(text(mpirun(2), shell_word(BERTH_WORKER), " overlap ", shell_word(folder.path())))
      .check_passed(2);
}

TEST_CASE("a killed rank ends the others") {
  job(mpirun(3) + on_cpus("killed")).check_failed({"rank 1", "signal 9"});
  // This launcher leaves the survivors running, and does not pass their status on.
  job("BERTH_DEADLINE=3 " + mpirun(3) + "--enable-recovery " + on_cpus("killed"))
      .check_ended({"all_reduce on cpu<0>", "rank 1 did not arrive", "deadline of 3 s"});
}

TEST_CASE("a stopped rank ends the others at the deadline") {
  job("BERTH_DEADLINE=3 " + mpirun(3) + on_cpus("stopped"))
      .check_failed({"rank 1 did not arrive", "deadline of 3 s"});
  job("BERTH_DEADLINE=0.5 " + mpirun(2) + on_cpus("absent"))
      .check_failed({"rank 0 ends: MPI's start-up did not finish"});
}

TEST_CASE("a rank that throws or leaves or disagrees ends the others at once") {
  job(mpirun(3) + on_cpus("throws")).check_failed({"the disk is full"});
  job(mpirun(3) + on_cpus("leaves"))
      .check_failed({"is at exit", "is at all_reduce (sum) of 4 f32"});
  job(mpirun(2) + on_cpus("differs")).check_failed({"of 4 f32", "of 5 f32", "the same calls"});
}

TEST_CASE("ranks that cannot reach each other never work alone") {
  job("RANK=0 WORLD_SIZE=2 " + on_cpus("all")).check_failed({"torchrun", "mpirun"});
  job("PMI_SIZE=2 " + on_cpus("all")).check_failed({"PMI_SIZE is 2"});
  job(pretending(1, "RANK= OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2") + on_cpus("all"))
      .check_failed({"rank 0 of 2", "MPI says rank 0 of 1"});
  job("BERTH_DEADLINE=soon " + on_cpus("all")).check_failed({"BERTH_DEADLINE is 'soon'"});
}

TEST_CASE("a job of several ranks names the transport that the program lacks") {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  setenv("OMPI_COMM_WORLD_SIZE", "2", 1);
  const auto message = message_of(
      [] { berth::detail::connection_of(berth::detail::device_for<berth::cpu<0>>(), {}); });
  unsetenv("OMPI_COMM_WORLD_SIZE");
  // NOLINTEND(concurrency-mt-unsafe)
  check_mentions(message, {"rank 0 of 2", "berth::mpi"});
}

TEST_CASE("a Slurm list gives its first host") {
  using berth::detail::first_slurm_host;
  CHECK(first_slurm_host("a-1,b") == "a-1");
  CHECK(first_slurm_host("gpu[03-05,9],login1") == "gpu03");
  CHECK(first_slurm_host("r[2,4]n[7]-ib") == "r2n7-ib");
  check_mentions(message_of([] { first_slurm_host("gpu[1-"); }), {"gpu[1-", "]"});
}

#ifdef BERTH_SIMULATED_WORKER
namespace {

std::string simulated(const char* scenario, const char* devices = "cuda:0,cuda:1") {
  return text("env NCCL_SOCKET_IFNAME=lo ", shell_word(BERTH_SIMULATED_WORKER), " ", scenario, " ",
              devices);
}

/// The same, with devices that each rank's shell works out.
std::string simulated_on(const char* devices) {
  return text("sh -c 'exec \"$@\" ", devices, "' sh ", simulated("all", ""));
}

std::string srun(const char* more) {
  return pretending(2, text("OMPI_COMM_WORLD_SIZE= SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=$R "
                            "SLURM_LOCALID=$R SLURM_STEP_NODELIST=\"127.0.0.[1-3]\" SLURM_JOB_ID=",
                            getpid(), " SLURM_STEP_ID=2 ", more));
}

std::string torchrun(int ranks, const std::string& more = "LOCAL_RANK=$R") {
  return pretending(
      ranks, text("RANK=$R WORLD_SIZE=", ranks, " MASTER_ADDR=localhost MASTER_PORT=29500 ", more));
}

}  // namespace

TEST_CASE("over NCCL each of four ranks touches only its own two GPUs") {
  const job four(mpirun(4) + simulated("all"));
  four.check_passed(4);
  check_mentions(four.output, {"rank 0 touched cards 0 4.", "rank 3 touched cards 3 7."});
}

TEST_CASE("NCCL ranks find each other with what torchrun gives") {
  const job two(torchrun(2) + simulated("all"));
  two.check_passed(2);
  check_mentions(two.output, {"rank 1 touched cards 1 3."});
  job(torchrun(2, "MASTER_ADDR=") + simulated("all")).check_failed({"set MASTER_ADDR"});
}

TEST_CASE("NCCL ranks on one machine have no socket beyond loopback") {
  // The second job's ranks would not find each other at MASTER_ADDR.
  for (const std::string& launcher :
       {mpirun(2), torchrun(2, "LOCAL_RANK=$R LOCAL_WORLD_SIZE=2 MASTER_ADDR=no..host")}) {
    job(text("-u NCCL_SOCKET_IFNAME BERTH_DEADLINE=20 ", launcher,
             shell_word(BERTH_SIMULATED_WORKER), " loopback cuda:0"))
        .check_passed(2);
  }
}

TEST_CASE("NCCL ranks find each other with what srun gives") {
  const job two(srun("SLURM_GPUS_PER_NODE=8") + simulated("all"));
  two.check_passed(2);
  check_mentions(two.output, {"rank 1 touched cards 1 3."});
}

TEST_CASE("where Slurm hides the other ranks' GPUs the error has the way out") {
  // The simulator hides no GPU, so each rank names its own.
  job(srun("SLURM_GPUS_PER_TASK=1") + simulated_on("cuda:$SLURM_LOCALID,cuda:7"))
      .check_failed({"invalid device ordinal", "--gpus-per-node"});
}

TEST_CASE("berth's own communicators may be non-blocking") {
  job("NCCL_COMM_BLOCKING=0 " + mpirun(2) + simulated("all")).check_passed(2);
}

TEST_CASE("two ranks on one GPU are named unless that is allowed") {
  const std::string same = "OMPI_COMM_WORLD_LOCAL_RANK=0";
  job(pretending(2, same) + simulated("all"))
      .check_failed(
          {"rank 0's gpu<0> (cuda:0) and rank 1's gpu<0> (cuda:0) are the same GPU, GPU-"});
  // NCCL cannot see this one: the GPUs are in different communicators.
  job(torchrun(2, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1") +
      simulated_on("cuda:$RANK,cuda:$((RANK + 1))"))
      .check_failed({"rank 1's gpu<0> (cuda:1) and rank 0's gpu<1> (cuda:1) are the same GPU"});
  job(pretending(2, same + " BERTH_ALLOW_SHARED_CARDS=1") + simulated("all")).check_passed(2);
}

TEST_CASE("a shared GPU is explained however NCCL words it") {
  for (const char* version : {"22809", "23000"}) {
    const std::string same = text("LOCAL_RANK=0 BERTH_SIMULATED_NCCL=", version);
    job(torchrun(2, same) + simulated("all"))
        .check_failed({"rank 0's gpu<0> (cuda:0) and rank 1's gpu<0> (cuda:0)", "same GPU, GPU-",
                       "BERTH_ALLOW_SHARED_CARDS"});
    // berth allows this, so NCCL is the one to refuse.
    job(torchrun(2, same + " BERTH_ALLOW_SHARED_CARDS=1 NCCL_HOSTID=one") + simulated("all"))
        .check_failed({"GPU is GPU-", "unset NCCL_HOSTID"});
  }
}

TEST_CASE("older NCCL gets two ranks of one process only without direct access") {
  const auto with = [](const std::string& variables) {
    return job(variables + " " + simulated("two-ranks"));
  };
  with("BERTH_SIMULATED_NCCL=22105")
      .check_failed({"ranks 0 and 1 of 2", "NCCL_P2P_DIRECT_DISABLE=1"});
  with("BERTH_SIMULATED_NCCL=22105 NCCL_P2P_DIRECT_DISABLE=1").check_passed(1);
  with("BERTH_SIMULATED_NCCL=22809").check_passed(1);
}

TEST_CASE("a collective on a GPU has a deadline") {
  job("BERTH_DEADLINE=3 " + mpirun(2) + simulated("stopped"))
      .check_failed({"rank 0 ends", "on gpu<0> (cuda:0)", "deadline of 3 s"});
}
#endif

#ifdef BERTH_HAS_NCCL
TEST_CASE("collectives and the reducer are exact over real NCCL" * doctest::test_suite("gpu")) {
  const int gpus = berth::gpu_count();
  job(text(on_real_gpus(2, gpus), mpirun(2), shell_word(BERTH_WORKER), " all ",
           gpus >= 4 ? "cuda:0,cuda:1" : "cuda:0,cuda:0"))
      .check_passed(2);
}
#endif
