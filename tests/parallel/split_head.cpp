// A head that is sharded over a pipeline's devices: its schedule, its gradients and its memory.
#include "llama_run.hpp"

using namespace berth;
using namespace testing;

namespace {

/// The gradients by name. Those of a parameter's shards are joined.
std::map<std::string, std::vector<double>> gradients_of(const parameter_list& parameters) {
  std::map<std::string, std::vector<double>> all;
  for (const parameter& each : parameters)
    std::ranges::copy(each.gradient(), std::back_inserter(all[each.name()]));
  return all;
}

}  // namespace

TEST_CASE("the interlaced schedule has 1F1B's bubble, and keeps to its limits in flight") {
  using namespace detail;
  constexpr std::size_t micro_batches = 40;
  const std::array<char, 8> places{};
  for (const std::size_t count : {2U, 3U, 8U}) {
    for (const bool tied : {false, true}) {
      std::vector<stage_estimate> stages;
      if (tied) stages.push_back({places.data(), {0}, true});
      for (std::size_t d = 0; d < count; ++d) stages.push_back({&places[d], {1}});
      stages.push_back({&places[count - 1], {0.5}, true});
      const auto passes = schedule_1f1b(stages, micro_batches, true);
      REQUIRE(passes.size() == 2 * micro_batches * stages.size());
      // A device has 3 of its own and 1.5 of the head for each. The stage before the head is a
      // round late, which costs as much as one more stage.
      CHECK(passes.back().end <= 4.5 * micro_batches + 3.0 * static_cast<double>(count));
      std::vector<std::size_t> done(micro_batches), held(stages.size()), most = held;
      for (const scheduled_pass& pass : passes) {
        REQUIRE(done[pass.micro_batch]++ ==
                (pass.backward ? 2 * stages.size() - 1 - pass.stage : pass.stage));
        held[pass.stage] = pass.backward ? held[pass.stage] - 1 : held[pass.stage] + 1;
        most[pass.stage] = std::max(most[pass.stage], held[pass.stage]);
      }
      for (std::size_t d = 0; d < count; ++d)
        CHECK(most[d + (tied ? 1 : 0)] == max_in_flight_interlaced(d, count));
      // Without backward passes: the stages fill, and then a round has one pass and the head.
      CHECK(schedule_1f1b(stages, micro_batches, false).back().end <=
            1.5 * micro_batches + static_cast<double>(count));
    }
  }
}

TEST_CASE("a split head gives the loss and gradients of a whole one") {
  // The sequence of one token has nothing to predict.
  const auto uneven = made_up_batches<cpu<0>>({{9, 2}, {1}, {17}, {3, 4, 5}, {2}});
  const auto single = made_up_batches<cpu<0>>({{9, 2, 1, 17, 3, 4, 5, 2}});
  const lora_options adapters{.rank = 2};
  for (const bool tied : {false, true}) {
    const decoder_weights<llama_family> weights(
        llama_json(1,
                   {{"tie_word_embeddings", tied}, {"num_hidden_layers", 3}, {"pad_token_id", 70}}),
        7);
    for (decoder_options options :
         {decoder_options{.full = true}, decoder_options{.lora = adapters}}) {
      const auto plain = load_llama<float, cpu<0>>(weights, options);
      const double loss = to_scalar(plain.pipeline.train(single));
      const auto want = gradients_of(plain.parameters);
      options.split_head = true;
      for (const std::vector<std::int64_t>& blocks :
           {std::vector<std::int64_t>{3}, {1, 2}, {1, 1, 1}, {0, 3, 0}}) {
        INFO("tied ", tied, ", full ", options.full, ", devices ", blocks.size());
        options.blocks = blocks;
        const std::array loaders{&load_llama<float, cpu<0>>, &load_llama<float, cpu<0>, cpu<1>>,
                                 &load_llama<float, cpu<0>, cpu<1>, cpu<2>>};
        const auto split = loaders.at(blocks.size() - 1)(weights, options);
        double forward = 0;
        for (const auto& part : split.pipeline.forward(uneven)) forward += to_scalar(part);
        CHECK(relative_error({forward}, {loss}) < 1e-6);
        CHECK(relative_error({to_scalar(split.pipeline.train(uneven))}, {loss}) < 1e-6);
        auto got = gradients_of(split.parameters);
        REQUIRE(got.size() == want.size());
        for (const auto& [name, values] : want) CHECK(relative_error(got[name], values) < 1e-5);
      }
    }
  }
}

TEST_CASE("a split head's loss may go through a later stage, but takes no other objective") {
  const decoder_weights<llama_family> weights(llama_json(1, {{"num_hidden_layers", 2}}), 7);
  const auto batches = made_up_batches<cpu<0>>({{9, 2}, {5}, {7}});
  const auto twice = [](const tensor<float, cpu<0>>& loss) { return loss * 2; };
  const decoder<llama_family, float, cpu<0>, cpu<1>> whole(weights, {.full = true}),
      split(weights, {.full = true, .split_head = true});
  whole.make_pipeline().then(twice).train(batches);
  split.make_pipeline().then(twice).train(batches);
  auto got = gradients_of(split.parameters());
  for (const auto& [name, values] : gradients_of(whole.parameters()))
    CHECK(relative_error(got[name], values) < 1e-5);
  struct other_objective : next_token_loss {};
  check_mentions(message_of<usage_error>([&] { split.make_pipeline(other_objective{}); }),
                 {"split_head", "next_token_loss"});
}

TEST_CASE("a split head's planned memory is never below its peak, and not far above") {
  const row_lengths lengths(7, {40, 24});
  for (const bool tied : {false, true}) {
    const decoder_weights<llama_family> weights(
        llama_json(2,
                   {{"tie_word_embeddings", tied}, {"num_hidden_layers", 6}, {"vocab_size", 1000}}),
        1);
    for (decoder_options options : {decoder_options{.full = true},
                                    decoder_options{.lora = lora_options{}, .recompute = true}}) {
      options.split_head = true;
      check_estimate<float, cpu<0>, cpu<1>, cpu<2>>(tied ? "tied" : "untied", weights, options,
                                                    lengths, 1.3);
    }
  }
}
