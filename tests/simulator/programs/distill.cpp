// distill on simulated GPUs.
#include <support/distillation.hpp>

using namespace testing;

TEST_CASE("distill takes PyTorch's steps with the teacher on other GPUs") {
  for (const words& layout :
       {words{"--devices=cuda:0", "--teacher-devices=cuda:1"},
        words{"--devices=cuda:1,cuda:0", "--teacher-devices=cuda:0,cuda:1", "--split-head"}}) {
    const distillation_run run;
    const outcome result =
        running_program(words{BERTH_SIMULATED_DISTILL} + run.flags() + layout).wait();
    REQUIRE_MESSAGE(result.code == 0, result.error);
    run.check_log();
  }
}
