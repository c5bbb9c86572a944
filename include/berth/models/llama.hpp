// A Llama, Qwen2 or Qwen3 model, split over devices.
#pragma once

#include <berth/models/llama_stage.hpp>
#include <berth/nn/embedding.hpp>

namespace berth {

/// `decoder<llama_family, T, First, Rest...>`. These models have no softcap, so an objective gets
/// the head as a plain `weight`.
template <Floating T, Device First, Device... Rest>
class llama : public decoder<llama_family, T, First, Rest...> {
  using base = decoder<llama_family, T, First, Rest...>;

 public:
  using stage_tuple = boost::hana::tuple<llama_stage<T, First>, llama_stage<T, Rest>...>;

  explicit llama(const llama_weights& weights, const llama_options& options = {})
      : base(weights, options), config_(weights.config()), stages_(base::stages()) {}

  const llama_config& config() const { return config_; }
  const stage_tuple& stages() const { return stages_; }

  template <class Batch = token_batch<First>, class Objective = next_token_loss>
  pipeline<Batch, tensor<float, First>> make_pipeline(Objective objective = {}) const {
    if constexpr (std::is_same_v<Objective, next_token_loss>)
      return base::template make_pipeline<Batch>();
    else
      return base::template make_pipeline<Batch>(detail::with_plain_head<Objective>{objective});
  }

 private:
  llama_config config_;
  stage_tuple stages_;
};

}  // namespace berth
