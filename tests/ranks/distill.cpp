// distill over ranks, each with a teacher of its own.
#include <ranks/job.hpp>
#include <support/distillation.hpp>

using namespace testing;

TEST_CASE("distill takes PyTorch's steps over ranks, also with sharded weights") {
  for (const auto& [ranks, more] :
       {std::pair{2, " --teacher-devices cpu:1"}, {3, " --shard-weights"}}) {
    const distillation_run run;
    std::string command = mpirun(ranks) + shell_word(BERTH_DISTILL);
    for (const std::string& word : run.flags()) command += " " + shell_word(word);
    const job done(command + " --devices cpu:0" + more);
    REQUIRE_MESSAGE(done.status == 0, done.output);
    run.check_log();
  }
}
