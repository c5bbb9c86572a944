// Ranks on the hosts of network.sh, which is the only place where these run.
#include <ranks/by_hand.hpp>

using namespace testing;

TEST_CASE("ranks rendezvous through a router at an IPv4 or IPv6 address" *
          doctest::skip(!routed())) {
  for (const char* host : {"10.1.0.2", "fd01::2", "[fd01::2]"}) {
    check_meets({.variables = by_hand(29500, host), .size = 3});
  }
  for (const char* address : {"10.1.0.2:4000", "[fd01::2]:4000"})
    check_meets({.variables = text("RANK=$R WORLD_SIZE=$N NCCL_COMM_ID=", address)});
}

TEST_CASE("ranks rendezvous at a name that rank 0's host resolves otherwise" *
          doctest::skip(!routed())) {
  // There, node0 is 127.0.1.1, and node0-v6 is unknown.
  check_meets({.variables = by_hand(29500, "node0")});
  check_meets({.variables = by_hand(29500, "node0-v6")});
  check_meets({.variables = "RANK=$R WORLD_SIZE=$N NCCL_COMM_ID=node0:4000"});
  check_meets({.variables = "SLURM_STEP_NUM_TASKS=$N SLURM_PROCID=$R SLURM_JOB_ID=7 "
                            "SLURM_STEP_NODELIST=node[0-1]"});
}

TEST_CASE("a rank that cannot reach rank 0's host says why" * doctest::skip(!routed())) {
  const started_rank unknown({.variables = by_hand(29500, "node9") + "BERTH_DEADLINE=1"}, 1);
  const started_rank cut_off({.variables = by_hand(29500) + "BERTH_DEADLINE=1", .hosts = "twin"},
                             1);
  unknown.ended().check_failed({"did not answer at node9", "cannot be looked up", "of 1 s"});
  cut_off.ended().check_failed({"did not answer at 10.1.0.2", "unreachable", "of 1 s"});
}

TEST_CASE("NCCL_COMM_ID chooses among a host's networks" * doctest::skip(!routed())) {
  check_meets({.variables = "RANK=$R WORLD_SIZE=$N NCCL_COMM_ID=10.3.0.1:4000", .hosts = "twin"});
  check_meets(
      {.variables = by_hand(29500, "10.3.0.1") + "NCCL_SOCKET_IFNAME=eth1", .hosts = "twin"});
}
