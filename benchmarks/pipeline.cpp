// How busy a pipeline keeps its devices.
//   pipeline overlap   a Llama on two one-core CPU devices, against the same without overlap
//   pipeline stages    8 devices with stages of fixed duration, against the schedule's ideal
#include <berth/models/decoder.hpp>
#include <berth/models/families/llama.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/custom.hpp>
#include <berth/optim/adamw.hpp>
#include <berth/optim/clip.hpp>

#include <nlohmann/json.hpp>

#include <numeric>
#include <thread>

#include "timing.hpp"

using namespace berth;

namespace {

using home = cpu<0>;

void overlap() {
  constexpr std::size_t parts = 8;
  constexpr std::size_t length = 256;
  set_threads<cpu<0>>(1);
  set_threads<cpu<1>>(1);
  const decoder_weights<llama_family> weights(nlohmann::json::parse(R"({
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
    "hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4,
    "num_attention_heads": 6, "num_key_value_heads": 2})"),
                                              1);
  const decoder<llama_family, float, cpu<0>, cpu<1>> model(weights, {.full = true});
  const auto stages = model.make_pipeline();
  adamw optimizer(model.parameters());
  std::vector<std::int32_t> ids(length);
  std::iota(ids.begin(), ids.end(), 0);
  const std::vector batches(parts, pack_rows<home>(std::vector{token_row{ids, ids}}));

  const auto update = [&] {
    clip_grad_norm<home>(model.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
  };
  const auto pipelined = [&] {
    stages.train(batches);
    update();
  };
  const auto in_turn = [&] {
    for (const auto& batch : batches) stages.train({batch});
    update();
  };
  const auto times = benchmark::take_turns<cpu<0>, cpu<1>>(
      {{"pipelined", pipelined}, {"one micro-batch at a time", in_turn}}, 15);
  benchmark::print("a training step of 8 micro-batches on two devices of one core each", times);
  std::printf("  %.2f x as fast; the ideal is %.2f\n", times[1].seconds / times[0].seconds,
              2.0 * parts / (parts + 1));
}

/// Holds its device for `seconds` forward and twice that backward, without using a core.
template <class D, class Next>
struct timed_stage {
  double cost;

  tensor<float, Next> operator()(const tensor<float, D>& x) const {
    const auto hold = [](double seconds, const tensor<float, D>& value) {
      auto out = value * 1.0F;  // waits for the copy that brings `value`
      enqueue<D>(
          [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
      return out;
    };
    using same = const tensor<float, D>&;
    return transfer<Next>(custom_op(
        [&](same input) { return hold(cost, input); },
        [hold, seconds = 2 * cost](same gradient, same) { return hold(seconds, gradient); }, x));
  }
};

using scalar = tensor<float, home>;

template <int N>
auto through_the_rest(const pipeline<scalar, tensor<float, cpu<N>>>& start, double seconds) {
  if constexpr (N == 7)
    return start.then(timed_stage<cpu<N>, home>{seconds});
  else
    return through_the_rest<N + 1>(start.then(timed_stage<cpu<N>, cpu<N + 1>>{seconds}), seconds);
}

void fixed_stages() {
  constexpr double forward = 0.01;
  constexpr std::size_t parts = 32;
  const auto chain = [&](double first) {
    return through_the_rest<1>(pipeline<scalar>{}.then(timed_stage<home, cpu<1>>{first}), forward);
  };
  const auto untied = chain(forward);
  const auto tied = chain(forward / 2).then(timed_stage<home, home>{forward / 2});
  const std::vector batches(parts, trainable(ones<float, home>({})));
  const auto times =
      benchmark::take_turns<cpu<0>, cpu<1>, cpu<2>, cpu<3>, cpu<4>, cpu<5>, cpu<6>, cpu<7>>(
          {{"8 stages", [&] { untied.train(batches); }},
           {"half of the first is a tied head", [&] { tied.train(batches); }}},
          5);
  benchmark::print("32 micro-batches on 8 devices, each 10 ms forward and 20 ms backward", times);
  const double ideal = 3 * forward * (parts + 7);
  for (const auto& each : times)
    std::printf("  %s: %.1f%% of the ideal of %.0f ms\n", each.name.c_str(),
                100 * ideal / each.seconds, 1e3 * ideal);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view which = argc > 1 ? argv[1] : "";
  if (argc > 2 || (argc == 2 && which != "overlap" && which != "stages"))
    throw usage_error("give no argument, overlap or stages");
  if (which != "stages") overlap();
  if (which != "overlap") fixed_stages();
} catch (const std::exception& error) {
  std::fprintf(stderr, "pipeline: %s\n", error.what());
  return 1;
}
