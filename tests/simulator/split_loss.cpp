// The split losses on simulated GPUs. Each case runs in a process of its own.
#include <simulator/simulator.hpp>
#include <spread/split_calls.hpp>

using namespace berth;
using namespace testing;
using namespace testing::losses;

TEST_CASE("the loss fixtures hold on 3 sm_90a GPUs") {
  simulator::present_gpus("90a");
  check_fixtures(split_calls<bf16, gpu<0>, gpu<1>, gpu<2>>(), true);
}

TEST_CASE("the loss fixtures hold on 8 GPUs") {
  check_fixtures(on_eight<float, gpu>(), true);
  check_edges<gpu<0>>(on_eight<float, gpu>(), 3);
}

TEST_CASE("a loss over 8 GPUs makes no host wait") {
  simulator::run_kernels(false);
  const auto hidden = trainable(zeros<float, gpu<0>>({9, 8})),
             head = trainable(zeros<float, gpu<0>>({100, 8}));
  const auto labels = zeros<std::int64_t, gpu<0>>({9});
  const auto pass = [&](loss_path path) {
    backward(on_eight<float, gpu>().loss(hidden, head, labels, {.path = path}, false));
  };
  pass(loss_path::row_pass);  // the first tests the links, which waits
  const long waits = simulator::host_waits();
  pass(loss_path::row_pass);
  pass(loss_path::epilogue);
  CHECK(simulator::host_waits() == waits);
  CHECK(simulator::gpus_with_context().size() == 8);
}
