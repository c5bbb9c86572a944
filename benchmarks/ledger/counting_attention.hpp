// The attention of cuDNN 9.19, as the ledger counts it: a call is one launch, and takes at least
// its share of a time that was measured on an H100.
#pragma once

#include <berth/detail/backend/cuda/cudnn_support.hpp>

#include "timed_gpu.hpp"

namespace ledger {

class counting_attention final : public berth::detail::attention_library {
  using attention_arrays = berth::detail::attention_arrays;
  using attention_plan = berth::detail::attention_plan;

 public:
  explicit counting_attention(timed_gpu& target) : target_(&target) {}

  std::string name() const override { return "cuDNN"; }

  bool takes(const berth::detail::attention_kind& wanted) const override {
    return berth::detail::cudnn_takes(91900, target_->capability(), wanted);
  }

  std::unique_ptr<berth::detail::attention_kernel> build(const attention_plan& plan) override {
    return std::make_unique<kernel>(*target_, plan);
  }

 private:
  class kernel final : public berth::detail::attention_kernel {
   public:
    kernel(timed_gpu& target, const attention_plan& plan) : target_(&target), plan_(plan) {}

    void forward(const attention_arrays& data) override { count("cuDNN forward", data, 2); }

    void backward(const attention_arrays& data) override {
      // The workspace, by the sizes in cuDNN's front end: dq at its own stride, and dk and dv for
      // every query head.
      const i64 width = plan_.kind.strides.query + 2 * plan_.kind.heads * plan_.kind.head_size;
      const auto workspace =
          berth::detail::allocate(*target_, berth::dtype::f32, {plan_.all.queries, width});
      count("cuDNN backward", data, 5);
    }

   private:
    /// Two of attention's seven GEMMs are forward, and five are backward.
    void count(const char* name, const attention_arrays& data, double products) const {
      // Both passes over 4 sequences of 2048 tokens, with 32 heads.
      const auto size = static_cast<double>(plan_.kind.head_size);
      const double measured = size <= 64 ? 0.79e-3 : 1.23e-3 * std::max(size / 128, 1.0);
      // A window costs as much as the causal sequence whose queries see as many keys.
      auto keys = static_cast<double>(plan_.length.keys);
      if (const auto window = static_cast<double>(plan_.kind.rule.window);
          window > 0 && window < keys)
        keys = window * (2 - window / keys);
      const double scores = static_cast<double>(data.q.extents[0] * plan_.kind.heads) * keys;
      work call{.tensor_flops = products * scores * size,
                .least_seconds = measured * products / 7 * scores / (4.0 * 2048 * 2048 * 32)};
      for (const auto* x : {&data.q, &data.k, &data.v, &data.out, &data.statistics, &data.d_out,
                            &data.dq, &data.dk, &data.dv})
        call.bytes += *x ? static_cast<double>(x->bytes()) : 0;
      target_->count(kind::attention, name, call);
    }

    timed_gpu* target_;
    attention_plan plan_;
  };

  timed_gpu* target_;
};

}  // namespace ledger
