// The causal convolution on matrices of [tokens, channels], whose rows may have gaps.
#pragma once

#include <berth/detail/backend/kernels/convolution.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/nn/detail/recurrent_pass.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

class convolution_pass {
 public:
  /// Checks the weight, and appends it to the node's `origins`.
  convolution_pass(const variable& weight, bool silu, node_inputs& origins)
      : weight_(as_dense(weight.value)), silu_(silu), input_(origins.size()) {
    const shape& extents = weight.value.extents;
    require((extents.rank() == 2 || (extents.rank() == 3 && extents[1] == 1)) && extents[-1] >= 1 &&
                extents[-1] <= most_taps,
            "causal_convolution: the weight has shape ", extents,
            ", not [channels, taps] or [channels, 1, taps] with 1 to ", most_taps, " taps");
    origins.push_back(weight.origin);
  }

  i64 channels() const { return (*weight_).extents[0]; }

  BERTH_LAZY array forward(const array& x, const recurrent_pass& pass) const {
    device& place = x.place();
    array y = allocate_like(x);
    if (!pass.resumes()) launch(place, convolution_kernel{problem_of(x, pass), y.write_rows()});
    if (pass.state == nullptr) return y;
    const state_slots slots =
        pass.slots(place, recurrent_state<>::convolution, (most_taps - 1) * channels());
    launch(place, convolution_state_kernel{problem_of(x, pass), slots, y.write_rows()});
    return y;
  }

  BERTH_LAZY void backward(gradient_sink& inputs, const array& dx, const array& dy, const array& x,
                           const recurrent_pass& pass) const {
    const i64 spans = divide_up(x.extents[0], convolution_problem::span);
    const array terms = inputs.wants(input_)
                            ? allocate(x.place(), dtype::f32, {spans, most_taps, channels()})
                            : array{};
    launch(x.place(), convolution_backward_kernel{problem_of(x, pass), dy.read_rows(),
                                                  dx.write_rows(), terms.write().as<float>()});
    if (!terms) return;
    const shape& extents = (*weight_).extents;
    const array by_tap =
        sliced(sum_to(terms, {most_taps, channels()}), 0, most_taps - extents[-1], extents[-1]);
    inputs.add(input_, reshaped(as_dense(transposed(by_tap)), extents));
  }

 private:
  static constexpr i64 most_taps = convolution_problem::most_taps;

  convolution_problem problem_of(const array& x, const recurrent_pass& pass) const {
    return {pass.sequences.read(),  x.read_rows(), (*weight_).read(), channels(),
            (*weight_).extents[-1], silu_};
  }

  saved weight_;
  bool silu_;
  std::size_t input_;
};

}  // namespace berth::detail
