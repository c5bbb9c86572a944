// Starts real processes under a launcher, on this machine only.
#pragma once

#include <berth/base/error.hpp>

#include <sys/wait.h>

#include <chrono>
#include <support/test.hpp>

namespace testing {

using berth::detail::text;

inline std::string shell_word(const std::filesystem::path& path) { return text("'", path, "'"); }

struct job {
  int status = 0;
  std::string output;  ///< of all ranks and the launcher
  bool hung = false;

  explicit job(const std::string& command) {
    constexpr std::chrono::seconds limit(90);
    const auto start = std::chrono::steady_clock::now();
    const std::string line =
        text("timeout -k 5 ", limit.count(), " env ", command, " 2>&1 </dev/null");
    FILE* pipe = popen(line.c_str(), "r");  // NOLINT(bugprone-command-processor)
    REQUIRE(pipe != nullptr);
    for (int c = std::fgetc(pipe); c != EOF; c = std::fgetc(pipe)) output += static_cast<char>(c);
    const int result = pclose(pipe);
    status = WIFEXITED(result) ? WEXITSTATUS(result) : -1;
    // The status does not tell: a rank that is killed gives 137 too.
    hung = std::chrono::steady_clock::now() - start >= limit;
  }

  bool says(const std::string& words) const { return output.find(words) != std::string::npos; }

  void check_passed(int ranks) const {
    INFO(output);
    CHECK(status == 0);
    for (int rank = 0; rank < ranks; ++rank) CHECK(says(text("rank ", rank, " passed")));
  }

  /// It has ended by itself, with these words, and no rank has had a result.
  void check_ended(const std::vector<std::string>& words) const {
    INFO(output);
    CHECK((!hung && !says("got through") && !says("rank 0 passed")));
    check_mentions(output, words);
  }

  void check_failed(const std::vector<std::string>& words) const {
    CHECK(status != 0);
    check_ended(words);
  }
};

inline std::string mpirun(int ranks) {
  return text(shell_word(BERTH_MPIRUN), " --allow-run-as-root --oversubscribe --bind-to none -n ",
              ranks,
              " --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
              " --mca odls_base_sigkill_timeout 0 --mca mpi_yield_when_idle 1 ");
}

/// mpirun, whose ranks also get the variables that another launcher would set. `$R` is the rank.
inline std::string pretending(int ranks, const std::string& variables) {
  return text(mpirun(ranks), "sh -c 'R=$OMPI_COMM_WORLD_RANK; exec env ", variables,
              " \"$@\"' sh ");
}

/// Two ranks share a GPU over loopback if the machine has only one.
inline std::string on_real_gpus(int gpus_wanted, int gpus) {
  if (gpus >= gpus_wanted) return "NCCL_SOCKET_IFNAME=lo ";
  MESSAGE("the ranks share a GPU, as there are only ", gpus);
  return "BERTH_ALLOW_SHARED_CARDS=1 CUDA_VISIBLE_DEVICES=0 NCCL_SOCKET_IFNAME=lo "
         "NCCL_IB_DISABLE=1 ";
}

}  // namespace testing
