// One forward and backward pass of experts' weight stacks that read the same rows, and of their
// adapter. The adapter has peft's layout: expert e owns the r rows of A from e * r on, and the
// columns e, e + experts, ... of B, whose rows are the outputs of all stacks.
//
// A bias is one more grouped GEMM, of depth 1: a column of factors times [experts, 1, outputs].
#pragma once

#include <berth/nn/detail/grouped_gemm.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// [experts, out, in], however the stack is stored.
inline shape stack_extents(const weight_data& stack, bool inputs_first) {
  const shape own = stack.extents();
  return inputs_first && !stack.packed && own.rank() == 3 ? shape{own[0], own[2], own[1]} : own;
}

class expert_projection {
 public:
  /// Appends the stacks' origins, and then those of A, B and the bias, which is optional.
  expert_projection(const std::vector<weight_data>& stacks, bool inputs_first, const variable& bias,
                    const adapter_data& given, const pass_context& pass, node_inputs& origins)
      : extents_(stack_extents(stacks[0], inputs_first)),
        inputs_first_(inputs_first),
        input_(origins.size()),
        decoding_(decoding_state::of(pass)) {
    for (const weight_data& each : stacks) {
      stacks_.emplace_back(as_dense(each.plain.value), each.packed);
      origins.push_back(each.plain.origin);
      needs_input_ = each.plain.tracked() || needs_input_;
    }
    const adapter_data adapter = pass.adapters ? given : adapter_data{};
    origins.insert(origins.end(), {adapter.a.origin, adapter.b.origin, bias.origin});
    if (bias) {
      require(bias.value.extents == shape{experts(), outputs()}, "experts: a bias has shape ",
              bias.value.extents, ", not ", shape{experts(), outputs()});
      bias_ = as_dense(bias.value);
    }
    if (!adapter.a) return;
    const shape &down = adapter.a.value.extents, &up = adapter.b.value.extents;
    require(down.rank() == 2 && down[0] > 0 && down[0] % experts() == 0 && down[1] == extents_[2] &&
                up == shape{outputs(), down[0]},
            "experts: an adapter of shapes ", down, " and ", up, " is not [", experts(),
            " * rank, ", extents_[2], "] and [", outputs(), ", ", experts(), " * rank]");
    require(adapter.dropout == 0, "experts: an adapter on experts cannot drop out");
    a_ = as_dense(adapter.a.value);
    b_ = as_dense(adapter.b.value);
    rank_ = down[0] / experts();
    scale_ = adapter.scale;
    needs_input_ = adapter.a.tracked() || needs_input_;
  }

  /// Whether `parameter_gradients` needs x.
  bool needs_input() const { return needs_input_; }

  bool has_bias() const { return bool{*bias_}; }

  /// Each stack's result. With `only_graph`, nothing but what the backward pass needs. A row gets
  /// the bias times its number in `factors`.
  BERTH_LAZY std::vector<array> forward(const grouped_gemm& gemms, const array& x, array factors,
                                        bool only_graph = false) {
    factors_ = std::move(factors);
    if (rank_ > 0) {
      reduced_ = gemms.rows().allocate_rows(x.type, depth());
      gemms.multiply({reduced_}, x, {stacked_a(x.type), nullptr}, false);
    }
    std::vector<array> all;
    if (only_graph) return all;
    const array b = rank_ > 0 ? stacked_b(x.type) : array{};
    for (std::size_t i = 0; i < stacks_.size(); ++i) {
      all.push_back(gemms.rows().allocate_rows(x.type, extents_[1]));
      if (factors_) gemms.multiply({all[i]}, factors_, {bias_of(*bias_, i), nullptr}, true);
      if (b) gemms.multiply({all[i], has_bias()}, reduced_, {outputs_of(b, i), nullptr}, false);
      gemms.multiply({all[i], has_bias() || bool{b}}, x, stack(i), flipped(i));
    }
    return all;
  }

  /// `dy` stays in use until both `input_gradient`, if wanted, and `parameter_gradients` are done.
  BERTH_LAZY void start_backward(const grouped_gemm& gemms, std::vector<array> dy) {
    dy_ = std::move(dy);
    if (rank_ == 0) return;
    const array b = stacked_b(reduced_.type);
    d_reduced_ = gemms.rows().allocate_rows(b.type, depth());
    for (std::size_t i = 0; i < dy_.size(); ++i)
      gemms.multiply({d_reduced_, i > 0}, dy_[i], {outputs_of(b, i), nullptr}, true);
  }

  BERTH_LAZY array input_gradient(const grouped_gemm& gemms) const {
    array dx = gemms.rows().allocate_rows(dy_[0].type, extents_[2]);
    if (rank_ > 0) gemms.multiply({dx}, d_reduced_, {stacked_a(dx.type), nullptr}, true);
    for (std::size_t i = 0; i < dy_.size(); ++i)
      gemms.multiply({dx, rank_ > 0 || i > 0}, dy_[i], stack(i), !flipped(i));
    return dx;
  }

  /// For a single stack. Nothing without a bias.
  BERTH_LAZY array factors_gradient(const grouped_gemm& gemms) const {
    if (!has_bias()) return {};
    array d_factors = gemms.rows().allocate_rows(dy_[0].type, 1);
    gemms.multiply({d_factors}, dy_[0], {bias_of(*bias_, 0), nullptr}, false);
    return d_factors;
  }

  BERTH_LAZY void parameter_gradients(const grouped_gemm& gemms, gradient_sink& inputs,
                                      const array& x) const {
    for (std::size_t i = 0; i < dy_.size(); ++i) {
      if (!inputs.wants(input_ + i)) continue;
      gemms.weight_gradient(inputs.float_buffer(input_ + i), flipped(i) ? x : dy_[i],
                            flipped(i) ? dy_[i] : x);
    }
    const std::size_t of_a = input_ + stacks_.size();
    if (inputs.wants(of_a + 2)) {
      const gradient_buffer sum = inputs.float_buffer(of_a + 2);
      for (std::size_t i = 0; i < dy_.size(); ++i)
        gemms.weight_gradient({bias_of(sum.data, i), sum.accumulate}, factors_, dy_[i]);
    }
    const auto add = [](const gradient_buffer& sum, const array& to, const array& term) {
      map_into(to, formula::add, term, sum.accumulate ? operand(to) : 0.0F);
    };
    if (inputs.wants(of_a)) {
      const array term = allocate(place(), dtype::f32, {experts(), depth(), extents_[2]});
      gemms.weight_gradient({term}, d_reduced_, x);
      const gradient_buffer sum = inputs.float_buffer(of_a);
      add(sum, a_by_expert(sum.data), sliced(term, 1, 0, rank_));
    }
    if (!inputs.wants(of_a + 1)) return;
    const array term = allocate(place(), dtype::f32, {experts(), outputs(), depth()});
    for (std::size_t i = 0; i < dy_.size(); ++i)
      gemms.weight_gradient({outputs_of(term, i)}, dy_[i], reduced_);
    map_into(term, formula::multiply, term, scale_);
    const gradient_buffer sum = inputs.float_buffer(of_a + 1);
    add(sum, b_by_expert(sum.data), sliced(term, 2, 0, rank_));
  }

  void end_backward() {
    dy_.clear();
    reduced_ = d_reduced_ = factors_ = {};
  }

 private:
  device& place() const { return reduced_.place(); }
  i64 experts() const { return extents_[0]; }
  i64 outputs() const { return std::ssize(stacks_) * extents_[1]; }
  i64 depth() const { return round_up(rank_, 8); }  ///< as cuBLAS's fast kernels need
  weight_data stack(std::size_t i) const { return {*stacks_[i].first, stacks_[i].second}; }

  bool flipped(std::size_t i) const { return inputs_first_ && !stacks_[i].second; }

  array bias_of(const array& all, std::size_t i) const {
    return sliced(reshaped(all, {experts(), 1, outputs()}), 2, static_cast<i64>(i) * extents_[1],
                  extents_[1]);
  }

  array outputs_of(const array& all, std::size_t i) const {
    return sliced(all, 1, static_cast<i64>(i) * extents_[1], extents_[1]);
  }

  array a_by_expert(const array& a) const { return reshaped(a, {experts(), rank_, extents_[2]}); }
  array b_by_expert(const array& b) const {
    return transposed(transposed(reshaped(b, {outputs(), rank_, experts()}), 0, 2), 1, 2);
  }

  /// `values` times `scale`, with zeros up to `depth()` along `axis`.
  BERTH_LAZY array deepened(const array& values, int axis, dtype type, float scale) const {
    adapter_key key("expert adapter");
    return decoding_state::cached(
        decoding_, key.add(values).add(i64{axis}).add(type).add(scale), [&] {
          shape extents = values.extents;
          extents[axis] = depth();
          const array out = allocate(place(), type, extents);
          map_into(sliced(out, axis, 0, rank_), formula::multiply, values, scale);
          map_into(sliced(out, axis, rank_, depth() - rank_), formula::copy, 0.0F);
          return std::vector{out};
        })[0];
  }
  array stacked_a(dtype type) const { return deepened(a_by_expert(*a_), 1, type, 1); }
  array stacked_b(dtype type) const { return deepened(b_by_expert(*b_), 2, type, scale_); }

  shape extents_;
  bool inputs_first_;
  std::size_t input_;
  decoding_state* decoding_;
  std::vector<std::pair<saved, shared_quantized>> stacks_;
  saved a_, b_, bias_;
  i64 rank_ = 0;
  float scale_ = 0;
  bool needs_input_ = false;
  array reduced_, d_reduced_, factors_;
  std::vector<array> dy_;
};

}  // namespace berth::detail
