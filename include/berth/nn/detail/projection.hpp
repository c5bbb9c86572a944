// One forward and backward pass of linear layers that read the same input.
//
// Where their weights lie in one matrix, or are dequantized into one, a single GEMM serves them
// all. If the operands also have margins, that GEMM takes the adapters as extra depth, and their
// terms never pass through memory:
//
//   y  = [x  reduced] [W  B]'        dx = [dy  d_reduced] [W]
//                                                         [A]
//
// Otherwise the adapters' terms are written first, and the large GEMM adds to them.
#pragma once

#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/detail/adapters.hpp>
#include <berth/nn/detail/joined_weights.hpp>

namespace berth::detail {

class projection {
 public:
  using node_inputs = std::vector<std::shared_ptr<node>>;

  /// Checks the layers against an `input` of that shape, and appends their tensors to `origins`.
  /// With `margins`, the caller promises to give x and dy a margin of `margin()`.
  /// With `zeros`, x and y have those columns too; the group must take them (`takes_padding`).
  projection(const layer_group& group, const shape& input, dtype type, const array& keys,
             bool margins, node_inputs& origins, zero_padding zeros = {})
      : place_(&group[0].weight.place()),
        type_(type),
        joined_(margins ? joined_matrix_of(group, zeros) : array{}),
        zeros_(zeros),
        adapters_(keys) {
    for (const linear_data& layer : group) {
      const adapter_data adapter = adapters_on() ? layer.adapter : adapter_data{};
      const shape size = checked_size(layer, adapter, input);
      layers_.push_back({joined_ ? array{} : layer.weight.plain.value, layer.weight.packed,
                         layer.bias.value, outputs_, size[0], origins.size()});
      if (adapter.a) adapters_.add(adapter, outputs_, origins.size() + of_a);
      origins.insert(origins.end(), {layer.weight.plain.origin, layer.bias.origin, adapter.a.origin,
                                     adapter.b.origin});
      trains_weight_ = trains_weight_ || layer.weight.plain.tracked();
      trains_a_ = trains_a_ || adapter.a.tracked();
      outputs_ += size[0] + zeros.outputs;
      inputs_ = size[1] + zeros.inputs;
    }
    few_rows_ = takes_few_rows(group, leading(input).elements());
    if (margins && !few_rows_ && (joined_ || all_quantized()))
      margin_ = margin_for(adapters_.depth());
  }

  /// Whether so many rows go to the kernels for decoding.
  static bool takes_few_rows(const layer_group& group, i64 rows) {
    if (few_rows_product() == nullptr || recording()) return false;
    const auto quantized = [](const linear_data& layer) { return layer.weight.packed != nullptr; };
    const decoding_tuning& limits = group[0].weight.place().tuning().decoding;
    return rows <=
           (std::ranges::any_of(group, quantized) ? limits.quantized_rows : limits.plain_rows);
  }

  i64 outputs() const { return outputs_; }
  i64 margin() const { return margin_; }
  const stacked_adapters& adapters() const { return adapters_; }

  array allocate_input(i64 rows) const {
    return allocate_with_margin(*place_, type_, rows, inputs_, margin_);
  }

  /// Whether `parameter_gradients` needs x, or at least its masked copies.
  bool needs_input() const { return trains_weight_ || trains_a_ || (adapted() && !reduced_); }
  bool needs_only_dropped() const { return adapters_.drops() && !trains_weight_; }

  /// `dropped` holds the adapters' masked copies of x, if the caller has made them.
  void forward(gradient_buffer y, const array& x, std::vector<array> dropped = {}) {
    add_biases(y);
    const array whole = few_rows_ ? joined_ : whole_matrix();
    if (adapted()) {
      stack_adapters(whole);
      reduce(margin_ > 0 ? margin_of(x, margin_) : narrow(x.extents[0]), x, dropped);
      dropped.clear();
    }
    if (adapted() && margin_ == 0) {
      multiply_into(y.data, reduced_, transposed(adapters_.b()), 1, y.beta());
      y.accumulate = true;
    }
    if (few_rows_) return few_rows_product()(y.data, y.accumulate, x, weights(), nullptr);
    if (whole) {
      return multiply_into(y.data, with_margin(x, margin_), transposed(with_margin(whole, margin_)),
                           1, y.beta());
    }
    for (const part& layer : layers_)
      multiply_into(layer.columns_of(y.data), x, transposed(layer.values(type_)), 1, y.beta());
  }

  /// Instead of `forward`, where only the backward pass is wanted.
  void skip_forward() {
    if (adapted()) stack_adapters({});
  }

  /// After `forward`: lets go of the memory of x, in whose margin `reduced` may lie.
  void release_input() {
    if (margin_ > 0 && recording()) reduced_ = copied(reduced_, type_);
  }

  /// `dy` stays in use until both `input_gradient`, if wanted, and `parameter_gradients` are done.
  void start_backward(const array& dy) {
    dy_ = dy;
    if (!adapted()) return;
    d_reduced_ = margin_ > 0 ? margin_of(dy, margin_) : narrow(dy.extents[0]);
    multiply_into(d_reduced_, dy, adapters_.b());
  }

  void input_gradient(gradient_buffer dx) const {
    const i64 depth = adapters_.drops() ? 0 : margin_;
    if (adapted() && depth == 0) {
      adapters_.input_gradient(dx, d_reduced_);
      dx.accumulate = true;
    }
    if (const array whole = whole_matrix()) {
      // Another pass may have stacked other values there since.
      if (depth > 0 && (!joined_ || joined_.memory->version() != stacked_version_))
        assign(sliced(whole, 0, outputs_, depth), adapters_.a());
      return multiply_into(dx.data, with_margin(dy_, depth), sliced(whole, 0, 0, outputs_ + depth),
                           1, dx.beta());
    }
    for (const part& layer : layers_) {
      multiply_into(dx.data, layer.columns_of(dy_), layer.values(type_), 1, dx.beta());
      dx.accumulate = true;
    }
  }

  void parameter_gradients(gradient_sink& inputs, const array& x, std::vector<array> dropped = {}) {
    for (const part& layer : layers_) {
      const array dy = layer.columns_of(dy_);
      if (inputs.wants(layer.input + of_bias))
        inputs.add(layer.input + of_bias, sum_to(dy, {layer.outputs}));
      add_product(inputs, layer.input + of_weight, transposed(dy), x);
    }
    if (!adapted()) return;
    if (!reduced_) reduce(narrow(dy_.extents[0]), x, dropped);
    adapters_.b_gradients(inputs, dy_, std::exchange(reduced_, {}));
    if (!adapters_.wants_a(inputs)) return;
    if (dropped.empty()) dropped = adapters_.dropped_from(x);
    adapters_.a_gradients(inputs, d_reduced_, x, dropped);
  }

  void end_backward() { dy_ = d_reduced_ = {}; }

 private:
  /// A layer's inputs of the node, from its first.
  enum : std::uint8_t { of_weight, of_bias, of_a };

  struct part {
    saved plain;  ///< absent if the weight is joined or quantized
    shared_quantized packed;
    array bias;
    i64 first_output, outputs;
    std::size_t input;

    bool quantized() const { return packed != nullptr; }
    array values(dtype type) const { return weight_data{*plain, packed}.values(type); }
    array columns_of(const array& y) const { return sliced(y, 1, first_output, outputs); }
  };

  static shape checked_size(const linear_data& layer, const adapter_data& adapter,
                            const shape& input) {
    const shape size = layer.weight.extents();
    require(input.rank() >= 1 && size.rank() == 2 && input[-1] == size[1],
            "linear: an input of shape ", input, " does not fit a weight of shape ", size,
            ", which is [out, in]");
    require(!layer.bias || layer.bias.value.extents == shape{size[0]},
            "linear: the bias has shape ", layer.bias.value.extents, ", not [", size[0], "]");
    const shape& down = adapter.a.value.extents;
    require(!adapter.a || (down.rank() == 2 && down[1] == size[1] &&
                           adapter.b.value.extents == shape{size[0], down[0]}),
            "linear: an adapter of shapes ", down, " and ", adapter.b.value.extents,
            " does not fit a weight of shape ", size);
    return size;
  }

  bool adapted() const { return adapters_.depth() > 0; }
  array narrow(i64 rows) const { return allocate(*place_, type_, {rows, adapters_.depth()}); }

  bool all_quantized() const { return std::ranges::all_of(layers_, &part::quantized); }

  std::vector<weight_data> weights() const {
    if (joined_) return {{joined_, nullptr}};
    std::vector<weight_data> all;
    all.reserve(layers_.size());
    for (const part& layer : layers_) all.push_back({*layer.plain, layer.packed});
    return all;
  }

  /// All weights as one matrix, if they can be had so without copying plain ones.
  array whole_matrix() const {
    if (joined_ || !all_quantized()) return joined_;
    array whole = allocate_joined(*place_, type_, {outputs_, inputs_}, margin_);
    const array values = sliced(whole, 1, 0, inputs_ - zeros_.inputs);
    for (const part& layer : layers_)
      dequantize_into(sliced(values, 0, layer.first_output, layer.outputs), *layer.packed);
    clear_padded_outputs(whole, 0);
    if (zeros_.inputs > 0)
      map_into(sliced(whole, 1, values.extents[1], zeros_.inputs), formula::copy, 0.0F);
    return whole;
  }

  /// The outputs run along this axis of `x`.
  void clear_padded_outputs(const array& x, int axis) const {
    if (zeros_.outputs == 0) return;
    for (const part& layer : layers_)
      map_into(sliced(x, axis, layer.first_output + layer.outputs, zeros_.outputs), formula::copy,
               0.0F);
  }

  void stack_adapters(const array& whole) {
    const bool extends = whole && margin_ > 0;
    if (adapter_cache::active()) {
      adapters_.stack_cached(*place_, type_, {outputs_, inputs_});
      if (extends) copy_b_into(margin_of(whole, margin_));
      return;
    }
    adapters_.stack(*place_, type_, {outputs_, inputs_},
                    extends ? sliced(whole, 0, outputs_, margin_) : array{},
                    extends ? margin_of(whole, margin_) : array{});
    if (extends) stacked_version_ = whole.memory->version();
  }

  /// A joined matrix keeps B in its padding from one token to the next.
  void copy_b_into(const array& padding) const {
    if (!joined_) return assign(padding, adapters_.b());
    adapter_cache::get(adapter_cache::key("B in the padding").add(adapters_.b()).add(padding), [&] {
      assign(padding, adapters_.b());
      return adapter_cache::arrays{};
    });
  }

  void reduce(const array& to, const array& x, std::vector<array>& dropped) {
    if (dropped.empty()) dropped = adapters_.dropped_from(x);
    reduced_ = to;
    adapters_.reduce(reduced_, x, dropped);
  }

  void add_biases(gradient_buffer& y) const {
    if (std::ranges::none_of(layers_, [](const part& layer) { return bool{layer.bias}; })) return;
    for (const part& layer : layers_) {
      const array own = layer.columns_of(y.data);
      map_into(own, formula::add, layer.bias ? operand(layer.bias) : 0.0F,
               y.accumulate ? operand(own) : 0.0F);
    }
    clear_padded_outputs(y.data, 1);
    y.accumulate = true;
  }

  device* place_;
  dtype type_;
  array joined_;
  zero_padding zeros_;
  stacked_adapters adapters_;
  std::vector<part> layers_;
  i64 inputs_ = 0, outputs_ = 0, margin_ = 0;
  bool trains_weight_ = false, trains_a_ = false, few_rows_ = false;
  std::optional<u64> stacked_version_;  ///< of the joined matrix, when A was written below it
  array reduced_, dy_, d_reduced_;
};

}  // namespace berth::detail
