// Qwen2.5-VL on two simulated T4s. Each case runs in a process of its own.
#include <berth/berth.hpp>
#include <berth/io/png.hpp>
#include <berth/models/families/qwen2_5_vl.hpp>

#include <simulator/simulator.hpp>
#include <support/test.hpp>

using namespace berth;
using namespace testing;

namespace {

/// The losses of a fixture's first steps in NF4, with two micro-batches each.
template <class T, class First, class... Rest>
std::vector<double> losses_of(const char* name, std::size_t steps) {
  const auto folder = fixtures() / "train" / name;
  const decoder_weights<qwen2_5_vl> weights =
      checkpoint(fixtures() / "models/qwen2.5-vl", {.quantize = quant_format::nf4});
  const peft_adapter adapter(folder / "adapter");
  const decoder<qwen2_5_vl, T, First, Rest...> model(weights, {.adapter = &adapter});
  const token_dataset data(folder / "data.jsonl",
                           {.images = weights.config().images, .image_files = &png_files});
  const auto passes = model.make_pipeline();
  adamw optimizer(model.parameters());
  std::vector<double> losses;
  for (std::size_t step = 0; step < steps; ++step) {
    const long waits = simulator::host_waits();
    std::vector<token_batch<First>> batches;
    for (const std::size_t first : {8 * step, 8 * step + 4}) {
      const std::vector rows{data[first], data[first + 1], data[first + 2], data[first + 3]};
      batches.push_back(pack_rows<First>(rows));
    }
    const auto count = full<std::int64_t, First>({}, batches[0].counted + batches[1].counted);
    for (auto& batch : batches) batch.n_items = count;
    const auto loss = passes.train(batches);
    optimizer.step();
    optimizer.zero_grad();
    if (step > 0) CHECK(simulator::host_waits() == waits);  // the first tests the link
    losses.push_back(to_scalar(loss));
  }
  return losses;
}

}  // namespace

TEST_CASE("Qwen2.5-VL in NF4 and f16 on two sm_75 GPUs has the losses of float32") {
  simulator::present_gpus("75");
  for (const char* name : {"qwen2.5-vl", "qwen2.5-vl-vision"}) {
    const auto want = losses_of<float, cpu<0>>(name, 3);
    const auto got = losses_of<f16, gpu<0>, gpu<1>>(name, 3);
    // A tenth of the 2% that f16 may cost: a model this small loses only 2% by being blind.
    for (std::size_t i = 0; i < want.size(); ++i) CHECK(std::abs(got[i] / want[i] - 1) < 2e-3);
  }
  CHECK(simulator::take_violations().empty());
  CHECK(simulator::gpus_with_context().size() == 2);
}
