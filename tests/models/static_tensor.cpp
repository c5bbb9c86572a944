// A family whose block keeps a tensor in a static variable, which one device then has for all.
#include <berth/berth.hpp>
#include <berth/models/costs.hpp>

#include <nlohmann/json.hpp>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

/// Stands for the static variable, so that a test can start again.
tensor<float, detail::erased_device> kept_gain;

struct keeping_family {
  static constexpr std::array model_types{"keeping"};
  using config = decoder_config;

  static config read_config(const config_reader& file) {
    config out = file.common();
    out.rope = file.rope(out.head_size);
    return out;
  }

  template <class T, class D>
  static auto make_block(const config& /*sizes*/, layer_loader<T, D>& /*load*/, int /*index*/) {
    return [](const tensor<T, D>& x, const sequence_context<D>& /*context*/) {
      if (!kept_gain.has_value()) kept_gain = full<float, D>({16}, 0.5F);
      return cast<T>(x * kept_gain);
    };
  }
};

decoder_weights<keeping_family> keeping_weights(int blocks) {
  kept_gain = {};
  return decoder_weights<keeping_family>({{"model_type", "keeping"},
                                          {"vocab_size", 32},
                                          {"hidden_size", 16},
                                          {"intermediate_size", 16},
                                          {"num_hidden_layers", blocks},
                                          {"num_attention_heads", 2}},
                                         1);
}

template <class... D>
float keeping_loss(const decoder_weights<keeping_family>& weights) {
  const decoder<keeping_family, float, D...> model(weights, {.full = true});
  const std::vector<std::int32_t> ids{1, 2, 3, 4};
  return to_scalar(model.make_pipeline().train(
      {pack_rows<detail::first_of<D...>>(std::vector<token_row>{{ids, ids}})}));
}

}  // namespace

DEVICE_TEST("a block cannot compute with another device's tensor") {
  CHECK(std::isfinite(keeping_loss<D>(keeping_weights(2))));
  check_usage_error([] { keeping_loss<D, Other>(keeping_weights(2)); },
                    {device_name<D>(), device_name<Other>(), "static"});
  CHECK(std::isfinite(keeping_loss<Other>(keeping_weights(2))));
  kept_gain = {};
}

TEST_CASE("a tensor that outlives the planner's dry run is refused") {
  const auto weights = keeping_weights(1);
  decoder_costs(weights, {.full = true},
                {.type = dtype::f32, .kind = device_kind::cpu, .micro_batches = 1, .tokens = 4});
  check_usage_error([&] { keeping_loss<cpu<0>>(weights); }, {"dry run", device_name<cpu<0>>()});
  kept_gain = {};
}
