// The LoRA adapters of layers that read the same input, stacked so that one GEMM serves them all.
//
// With the A's one below the other and the scaled B's along a diagonal,
//
//   reduced = x A'          y += reduced B'
//   d_reduced = dy B        dx += d_reduced A
//
// With dropout each adapter sees a masked copy of x, so each has its own GEMM with A.
#pragma once

#include <berth/detail/backend/kernels/adapters.hpp>
#include <berth/detail/backend/launch.hpp>
#include <berth/detail/backend/multiply.hpp>
#include <berth/nn/detail/decoding_state.hpp>
#include <berth/nn/detail/lora_padding.hpp>
#include <berth/nn/dropout.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// Adds `left * right * alpha` to the gradient of a node's input, if that needs one.
inline void add_gemm(gradient_sink& inputs, std::size_t input, const array& left,
                     const array& right, float alpha = 1) {
  if (!inputs.wants(input)) return;
  const gradient_buffer sum = inputs.buffer(input);
  multiply_into(sum.data, left, right, alpha, sum.beta());
}

class stacked_adapters {
 public:
  /// With `keys`, one for each row of the input, the adapters drop out.
  explicit stacked_adapters(const array& keys) : keys_(as_dense(keys)) {}

  /// The layer's outputs start at `first_output`. Its A and B are the node's inputs from `input`
  /// on.
  void add(const adapter_data& adapter, i64 first_output, std::size_t input) {
    const shape& up = adapter.b.value.extents;
    const float probability = keys_ ? adapter.dropout : 0;
    check_probability(probability);
    parts_.push_back({{ranks_, up[1], first_output, up[0]},
                      {probability, adapter.seed},
                      adapter.scale,
                      input,
                      as_dense(adapter.a.value),
                      as_dense(adapter.b.value)});
    ranks_ += up[1];
    inputs_ = adapter.a.value.extents[1];
    drops_ = drops_ || probability > 0;
  }

  i64 depth() const { return stacked_depth(ranks_); }
  bool drops() const { return drops_; }
  const array& a() const { return a_; }  ///< [depth, inputs]
  const array& b() const { return b_; }  ///< [outputs, depth]

  /// Makes `a()` and `b()`, and writes the same to the two further matrices if they are given.
  void stack(device& place, dtype type, const shape& weight, const array& second_a,
             const array& second_b) {
    a_ = allocate(place, type, {depth(), weight[1]});
    b_ = allocate(place, type, {weight[0], depth()});
    if (!fused()) return stack_one_by_one(second_a, second_b);
    stack_adapters_kernel kernel;
    kernel.a = a_.write_rows();
    kernel.second_a = second_a.write_rows();
    kernel.b = b_.write_rows();
    kernel.second_b = second_b.write_rows();
    kernel.depth = depth();
    kernel.inputs = weight[1];
    kernel.outputs = weight[0];
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      const part& own = parts_[i];
      kernel.sources[i] = {own.place, own.a.read().as<float>(), own.b.read().as<float>(),
                           own.scale};
    }
    kernel.source_inputs = inputs_;
    launch(place, kernel);
  }

  /// Takes `a()` and `b()` from the cache, and stacks them only if they are not there.
  BERTH_LAZY void stack_cached(decoding_state& cache, device& place, dtype type,
                               const shape& weight) {
    adapter_key key("stacked adapters");
    key.add(type).add(weight[0]).add(weight[1]);
    for (const part& own : parts_)
      key.add(own.a).add(own.b).add(own.scale).add(own.place.first_output);
    const std::vector<array> both = decoding_state::cached(&cache, key, [&] {
      stack(place, type, weight, {}, {});
      return std::vector{a_, b_};
    });
    a_ = both[0];
    b_ = both[1];
  }

  /// Room for each adapter's masked copy of `x`, or nothing if no kernel would write those.
  std::vector<array> allocate_dropped(const array& x) const {
    std::vector<array> dropped(drops_ && fused() ? parts_.size() : 0);
    for (array& each : dropped) each = allocate_like(x);
    return dropped;
  }

  /// Tells the kernel that makes the input to write these too.
  dropped_copies describe(const std::vector<array>& dropped) const {
    if (dropped.empty()) return {};
    check_keys(keys_, dropped[0].extents);
    dropped_copies out{.count = static_cast<int>(dropped.size()), .keys = keys_.read()};
    for (std::size_t i = 0; i < dropped.size(); ++i)
      out.copies[i] = {dropped[i].write_rows(), parts_[i].rule};
    return out;
  }

  /// The masked copies of an input that exists already.
  BERTH_LAZY std::vector<array> dropped_from(const array& x) const {
    std::vector<array> dropped = allocate_dropped(x);
    if (drops_ && !fused()) {
      for (const part& own : parts_) dropped.push_back(mask_of(own)(x));
    } else if (drops_) {
      launch(x.place(), dropout_kernel{.x = x.read_rows(),
                                       .dropped = describe(dropped),
                                       .size = {x.extents[0], x.extents[1], 4}});
    }
    return dropped;
  }

  void reduce(const array& reduced, const array& x, const std::vector<array>& dropped) const {
    if (!drops_) return multiply_into(reduced, x, transposed(a_));
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      // The last one takes the rows of zeros along, so that all of `reduced` is written.
      const i64 first = parts_[i].place.first_rank;
      const i64 count = i + 1 < parts_.size() ? parts_[i].place.rank : depth() - first;
      multiply_into(sliced(reduced, 1, first, count), dropped[i],
                    transposed(sliced(a_, 0, first, count)));
    }
  }

  /// Gives `dx` the adapters' share.
  BERTH_LAZY void input_gradient(const gradient_buffer& dx, const array& d_reduced) const {
    if (!drops_) return multiply_into(dx.data, d_reduced, a_, 1, dx.beta());
    if (fused() && std::ranges::all_of(parts_, [](const part& own) {
          return own.place.rank <= dropped_product_kernel::most_rank;
        })) {
      return add_dropped_products(dx, d_reduced);
    }
    for (const part& own : parts_) {
      const array term = multiply(own.ranks_of(d_reduced, 1), own.ranks_of(a_, 0));

      const bool adds = dx.accumulate || &own != &parts_.front();
      map_into(dx.data, formula::add, mask_of(own)(term), adds ? operand(dx.data) : 0.0F);
    }
  }

  bool wants_a(const gradient_sink& inputs) const {
    return std::ranges::any_of(parts_, [&](const part& own) { return inputs.wants(own.input); });
  }

  void a_gradients(gradient_sink& inputs, const array& d_reduced, const array& x,
                   const std::vector<array>& dropped) const {
    if (drops_ || parts_.size() == 1) {
      for (std::size_t i = 0; i < parts_.size(); ++i) {
        add_gemm(inputs, parts_[i].input, transposed(parts_[i].ranks_of(d_reduced, 1)),
                 sliced(drops_ ? dropped[i] : x, 1, 0, inputs_));
      }
      return;
    }
    const array all = allocate(x.place(), dtype::f32, a_.extents);
    multiply_into(all, transposed(d_reduced), x);
    for (const part& own : parts_) inputs.add(own.input, own.ranks_of(all, 0));
  }

  void b_gradients(gradient_sink& inputs, const array& dy, const array& reduced) const {
    for (const part& own : parts_) {
      add_gemm(inputs, own.input + 1,
               transposed(sliced(dy, 1, own.place.first_output, own.place.outputs)),
               own.ranks_of(reduced, 1), own.scale);
    }
  }

 private:
  struct part {
    adapter_place place;
    dropout_rule rule;
    float scale;
    std::size_t input;
    array a, b;

    array ranks_of(const array& stacked, int axis) const {
      return sliced(stacked, axis, place.first_rank, place.rank);
    }
  };

  /// The kernels take a few adapters. More than that are handled one by one.
  bool fused() const { return parts_.size() <= most_siblings; }

  dropout_mask mask_of(const part& own) const {
    return {own.rule.probability, own.rule.salt, keys_};
  }

  void stack_one_by_one(const array& second_a, const array& second_b) const {
    for (const array& stacked : {a_, b_}) map_into(stacked, formula::copy, 0.0F);
    for (const part& own : parts_) {
      assign(sliced(own.ranks_of(a_, 0), 1, 0, inputs_), own.a);
      map_into(sliced(own.ranks_of(b_, 1), 0, own.place.first_output, own.place.outputs),
               formula::multiply, own.b, own.scale);
    }
    if (second_a) assign(second_a, a_);
    if (second_b) assign(second_b, b_);
  }

  void add_dropped_products(const gradient_buffer& dx, const array& d_reduced) const {
    dropped_product_kernel kernel;
    kernel.count = static_cast<int>(parts_.size());
    kernel.keys = keys_.read();
    kernel.d_reduced = d_reduced.read_rows();
    kernel.a = a_.read_rows();
    kernel.dx = dx.data.write_rows();
    kernel.accumulate = dx.accumulate;
    kernel.rows = dx.data.extents[0];
    kernel.columns = dx.data.extents[1];
    for (std::size_t i = 0; i < parts_.size(); ++i)
      kernel.terms[i] = {parts_[i].place, parts_[i].rule};
    launch(dx.data.place(), kernel);
  }

  array keys_;
  std::vector<part> parts_;
  i64 ranks_ = 0;
  i64 inputs_ = 0;  ///< of each A, without any padding
  bool drops_ = false;
  array a_, b_;
};

}  // namespace berth::detail
