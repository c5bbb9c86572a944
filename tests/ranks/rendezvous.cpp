// The TCP rendezvous of ranks on GPUs: with late ranks, stray clients and other jobs.
#include <berth/parallel/detail/rendezvous_server.hpp>

#include <poll.h>

#include <fstream>
#include <ranks/by_hand.hpp>

using namespace testing;

namespace {

std::string under_srun(int port) {
  return text("SLURM_STEP_NUM_TASKS=$N SLURM_PROCID=$R SLURM_STEP_NODELIST=", first_host(),
              " MASTER_PORT=", port, " ");
}

std::string named_port(int port) { return text("NCCL_COMM_ID=", first_host(), ":", port, " "); }

/// Rank 0 of one job and rank 1 of another are alone for a while. Then their partners come.
void check_apart(const std::string& first, const std::string& second) {
  INFO(first, " beside ", second);
  const plan a{.variables = first, .scenario = "meet-a"};
  const plan b{.variables = second, .scenario = "meet-b"};
  const started_rank a0(a, 0);
  const started_rank b1(b, 1);
  let_ranks_run();
  CHECK((a0.waits() && b1.waits()));
  // The second job does not have to wait for the first.
  const started_rank b0(b, 0);
  b0.check_passed();
  b1.check_passed();
  const started_rank a1(a, 1);
  a0.check_passed();
  a1.check_passed();
}

/// Returns once rank 0 listens.
test_socket call(int port) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    test_socket caller;
    if (caller.connect_to(port)) return caller;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  FAIL("nothing listens on port ", port);
  return {};
}

bool has_caller(const test_socket& listener) {
  pollfd waiting{.fd = listener.get(), .events = POLLIN, .revents = 0};
  return poll(&waiting, 1, 0) == 1;
}

/// Two listeners, of which the second has the port after the first's.
std::array<test_socket, 2> neighbours() {
  for (int attempt = 0; attempt < 100; ++attempt) {
    std::array<test_socket, 2> pair;
    if (pair[0].listen_on(0) && pair[1].listen_on(pair[0].port() + 1)) return pair;
  }
  FAIL("no two neighbouring ports are free");
  return {};
}

}  // namespace

TEST_CASE("ranks wait for a rank 0 that comes after NCCL would have given up") {
  const plan all{.variables = by_hand(free_port()), .size = 3};
  const started_rank second(all, 1);
  const started_rank third(all, 2);
  let_ranks_run();
  started_rank(all, 0).check_passed();
  second.check_passed();
  third.check_passed();
}

TEST_CASE("at the deadline the ranks say who is missing") {
  const auto start = std::chrono::steady_clock::now();
  started_rank({.variables = by_hand(free_port()) + "BERTH_DEADLINE=1"}, 1)
      .ended()
      .check_failed({"rank 1 ends", "rank 0 did not answer at " + first_host(), "refused",
                     "deadline of 1 s"});
  CHECK(std::chrono::steady_clock::now() - start >= std::chrono::seconds(1));

  const std::string common = by_hand(free_port());
  const started_rank patient({.variables = common, .size = 4}, 2);
  let_ranks_run();
  const started_rank first({.variables = common + "BERTH_DEADLINE=2", .size = 4}, 0);
  for (const started_rank& each : {first, patient})
    each.ended().check_failed({"rank 1, rank 3 did not arrive", "deadline of 2 s"});
}

TEST_CASE("a rank that is killed while it waits can be started again") {
  const plan all{.variables = by_hand(free_port()), .size = 3};
  const started_rank first(all, 0);
  CHECK(started_rank(all, 1, "timeout 0.7").ended().status == 124);
  const started_rank second(all, 1);
  started_rank(all, 2).check_passed();
  first.check_passed();
  second.check_passed();
}

TEST_CASE("a rank that dies later ends the others as soon as NCCL reports it") {
  for (const char* mode : {"", "NCCL_COMM_BLOCKING=0"}) {
    const plan all{.variables = by_hand(free_port()) + mode, .scenario = "killed"};
    const started_rank second(all, 1);
    started_rank(all, 0).ended().check_failed({"rank 0 ends", "on gpu<0>", "remote error"});
  }
}

TEST_CASE("torchrun's port and the next one are left alone") {
  // The stores of two jobs under torchrun.
  auto stores = neighbours();
  const int port = stores[0].port();
  check_meets({.variables = by_hand(port)});
  CHECK((!has_caller(stores[0]) && !has_caller(stores[1])));

  // The second job starts while the first is waiting.
  stores[1] = {};
  const plan all{.variables = by_hand(port)};
  const started_rank first(all, 0);
  let_ranks_run();
  CHECK(stores[1].listen_on(port + 1));
  started_rank(all, 1).check_passed();
  first.check_passed();
}

TEST_CASE("jobs of one size never mix") {
  const int port = free_port();
  const std::string same = by_hand(port);
  const std::string slurm = under_srun(port);
  const std::string mpi = text("OMPI_COMM_WORLD_RANK=$R OMPI_COMM_WORLD_SIZE=$N ", same);
  check_apart(same + named_port(port), by_hand(port + 1) + named_port(port));
  check_apart(same + "TORCHELASTIC_RUN_ID=a", same + "TORCHELASTIC_RUN_ID=b");
  check_apart(same + "BERTH_JOB_ID=a", same + "BERTH_JOB_ID=b");
  check_apart(slurm + "SLURM_JOB_ID=7 SLURM_STEP_ID=0", slurm + "SLURM_JOB_ID=7 SLURM_STEP_ID=1");
  // Scripts under srun and mpirun often set torchrun's variables.
  check_apart(slurm + same + "SLURM_JOB_ID=7", slurm + same + "SLURM_JOB_ID=8");
  check_apart(mpi + "PMIX_NAMESPACE=a", mpi + "PMIX_NAMESPACE=b");
}

TEST_CASE("ranks of one job may differ in what does not name it") {
  // torchrun counts restarts on each machine, and each may be a Slurm job of its own.
  check_meets({.variables = by_hand(free_port()) +
                            "TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=$R "
                            "SLURM_STEP_NUM_TASKS=1 SLURM_JOB_ID=$R"});
  check_meets({.variables = under_srun(free_port()) + "SLURM_JOB_ID=$R BERTH_JOB_ID=one"});
}

TEST_CASE("jobs that nothing tells apart stop when a rank comes twice") {
  for (const int twice : {0, 1}) {
    const plan all{.variables = by_hand(free_port()), .size = 3};
    std::vector<started_rank> ranks{{all, 0}, {all, twice}};
    if (twice != 0) ranks.emplace_back(all, twice);
    for (const started_rank& each : ranks)
      each.ended().check_failed({text("two processes are rank ", twice), "BERTH_JOB_ID"});
  }
}

TEST_CASE("a rank that finds only another job names it and does not disturb it") {
  const int port = free_port();
  const plan other{.variables = by_hand(port) + named_port(port)};
  const started_rank first(other, 0);
  call(port);
  started_rank({.variables = other.variables + "BERTH_DEADLINE=1", .size = 3}, 1)
      .ended()
      .check_failed({"this job is 3 ranks", "another job is there: 2 ranks"});
  started_rank(other, 1).check_passed();
  first.check_passed();
}

TEST_CASE("stray and silent clients do not hold the ranks up") {
  const int port = free_port();
  const plan all{.variables = by_hand(port) + named_port(port) + "BERTH_DEADLINE=8"};
  // There are more clients than rank 0 may have open files.
  const started_rank first(all, 0, "ulimit -n 64;");
  call(port);
  std::vector<test_socket> clients;
  for (const std::string& words :
       {std::string("GET / HTTP/1.1\r\n\r\n"), std::string("b"), std::string(5000, '\xFF')}) {
    clients.push_back(call(port));
    CHECK(send(clients.back().get(), words.data(), words.size(), MSG_NOSIGNAL) > 0);
  }
  while (clients.size() < 100) clients.push_back(call(port));
  started_rank(all, 1).check_passed();
  first.check_passed();
}

TEST_CASE("many ranks get all bytes in order and a client with a wrong message gets no slot") {
  using namespace berth::detail;
  constexpr int size = 40;
  const rendezvous_address point{.host = first_host(), .ports = {free_port()}, .job = "many"};
  // Together they are more than a socket takes at once.
  const auto bytes_of = [](int rank) { return std::string(50'000, static_cast<char>(rank)); };
  std::vector<std::future<std::string>> results;
  const auto start = [&](int rank) {
    results.push_back(std::async(std::launch::async, [&, rank] {
      return gather_at(point, {.rank = rank, .size = size}, bytes_of(rank), 30);
    }));
  };
  start(0);
  call(point.ports[0]);
  const socket_address address = look_up_host(point.host).all.at(0).with_port(point.ports[0]);
  for (const char* wrong : {"more\n1\n", "many\n40\n", "many\n-1\n", "many\n1", ""}) {
    rendezvous_channel channel = rendezvous_channel::call(address, 100);
    channel.send(message_kind::arrival, wrong);
    for (const countdown limit(5); channel.open() && !limit.expired();) await_channels({&channel});
    CHECK_MESSAGE(!channel.open(), std::string(wrong));
  }
  std::string all = bytes_of(0);
  for (int rank = 1; rank < size; ++rank) {
    start(rank);
    all += bytes_of(rank);
  }
  for (auto& each : results) CHECK((each.get() == all));
}

TEST_CASE("a program that has the named port keeps it and is sent nothing") {
  test_socket owner;
  REQUIRE(owner.listen_on(0));
  check_meets({.variables = under_srun(owner.port())});
  while (has_caller(owner)) {
    const berth::detail::descriptor caller(accept(owner.get(), nullptr, nullptr));
    char byte = 0;
    CHECK(recv(caller.get(), &byte, 1, 0) <= 0);
  }
}

TEST_CASE("rank 0 listens on loopback only if all ranks are on its machine") {
  using namespace berth::detail;
  const auto listens_at = [](const berth::launch_info& launch, const char* host) {
    const int port = free_port();
    const rendezvous_address point = find_rendezvous_address(launch, host_and_port{host, port});
    const rendezvous_server first(point, launch.size, countdown(5));
    std::string address;  // in the kernel's hexadecimal
    for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
      std::ifstream channels(table);
      for (std::string slot, own, peer, state, rest;
           getline(channels >> slot >> own >> peer >> state, rest);) {
        if (state == "0A" && std::stoi(own.substr(own.find(':') + 1), nullptr, 16) == port)
          address += own.substr(0, own.find(':'));
      }
    }
    REQUIRE(!address.empty());
    return address == "0100007F"                            ? "loopback"
           : address.find_first_not_of('0') == address.npos ? "all"
                                                            : address;
  };
  const berth::launch_info untold{.size = 2, .local_size = 2, .local_size_known = false};
  CHECK(listens_at({.size = 2, .local_size = 2}, "node0") == "loopback");
  for (const char* host : {"localhost", "127.0.0.1", "::1"})
    CHECK(listens_at(untold, host) == "loopback");
  CHECK(listens_at(untold, "node0") == "all");
  CHECK(listens_at({.size = 4, .local_size = 2}, "localhost") == "all");
}

TEST_CASE("a bad address is refused at once") {
  const auto check_refused = [](const std::string& variable, const std::string& words) {
    started_rank({.variables = by_hand(29500) + variable}, 1).ended().check_failed({words});
  };
  for (const char* bad :
       {"127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", ":80", "::1:80", "[::1:80"})
    check_refused(text("NCCL_COMM_ID=", bad), text("NCCL_COMM_ID is '", bad, "', not host:port"));
  check_refused("MASTER_PORT=65536", "MASTER_PORT is 65536, not a port");
}
