// One forward and backward pass of linear layers that read the same input.
//
// If their weights are joined in one matrix, or are dequantized into one, one GEMM serves them all.
// LoRA then has two strategies. With padded operands, that GEMM takes the adapters as extra depth,
// and their terms never pass through memory:
//
//   y  = [x  reduced] [W  B]'        dx = [dy  d_reduced] [W]
//                                                         [A]
//
// With a dense operand, the adapters' terms are written first, and the large GEMM adds to them.
#pragma once

#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/detail/adapters.hpp>

namespace berth::detail {

/// The weights of a group of layers. A GEMM acquires them as matrices of its own type, and releases
/// them by dropping those: a quantized weight is dequantized only for that long.
class projection_weights {
 public:
  /// With `joins`, weights that `join_weights` has joined are used as one matrix.
  projection_weights(const layer_group& group, zero_padding zeros, bool joins)
      : joined_(joins ? joined_matrix_of(group, zeros) : array{}) {
    for (const linear_data& layer : group)
      parts_.emplace_back(joined_ ? array{} : layer.weight.plain.value, layer.weight.packed);
  }

  /// Whether the one matrix lasts from pass to pass.
  bool resident() const { return bool{joined_}; }

  bool has_whole() const {
    return resident() ||
           std::ranges::all_of(parts_, [](const auto& part) { return part.second != nullptr; });
  }

  /// All weights as one matrix. Needs `has_whole()`.
  array acquire_whole(dtype type, const joined_layout& layout) const {
    if (resident()) return joined_;
    array whole = layout.allocate(parts_[0].second->place(), type);
    const auto [zero_rows, zero_columns] = layout.zeros;
    const array values = sliced(whole, 1, 0, layout.inputs - zero_columns);
    i64 first = 0;
    for (const auto& [plain, packed] : parts_) {
      const i64 rows = packed->extents[0];
      dequantize_into(sliced(values, 0, first, rows), *packed);
      if (zero_rows > 0) map_into(sliced(whole, 0, first + rows, zero_rows), formula::copy, 0.0F);
      first += rows + zero_rows;
    }
    if (zero_columns > 0)
      map_into(sliced(whole, 1, values.extents[1], zero_columns), formula::copy, 0.0F);
    return whole;
  }

  /// One layer's matrix, for a group that has no whole one.
  array acquire(std::size_t layer, dtype type) const {
    return weight_data{*parts_[layer].first, parts_[layer].second}.values(type);
  }

  /// The weights as they are stored, for a kernel that reads codes.
  std::vector<weight_data> stored() const {
    if (resident()) return {{joined_, nullptr}};
    std::vector<weight_data> all;
    all.reserve(parts_.size());
    for (const auto& [plain, packed] : parts_) all.push_back({*plain, packed});
    return all;
  }

 private:
  array joined_;
  std::vector<std::pair<saved, shared_quantized>> parts_;
};

/// What the caller of a projection promises of its operands.
struct projection_operands {
  bool padded_x = false, padded_dy = false;  ///< it has LoRA padding of `padding()` columns
  zero_padding zeros{};                      ///< x and y have these columns too; see `takes_zeros`
};

class projection {
 public:
  /// Checks the layers against an `input` of that shape, and appends their tensors to `origins`.
  BERTH_LAZY projection(const layer_group& group, const shape& input, dtype type,
                        const layer_pass& pass, node_inputs& origins,
                        projection_operands operands = {})
      : place_(&group[0].weight.place()),
        type_(type),
        operands_(operands),
        weights_(group, operands.zeros, operands.padded_x || operands.padded_dy),
        adapters_(pass.dropout_keys),
        decoding_(decoding_state::of(pass.context)) {
    for (const linear_data& layer : group) {
      const adapter_data adapter = pass.context.adapters ? layer.adapter : adapter_data{};
      const shape size = checked_size(layer, adapter, input);
      layers_.push_back({layer.bias.value, outputs_, size[0], origins.size()});
      if (adapter.a) adapters_.add(adapter, outputs_, origins.size() + of_a);
      origins.insert(origins.end(), {layer.weight.plain.origin, layer.bias.origin, adapter.a.origin,
                                     adapter.b.origin});
      trains_weight_ = trains_weight_ || layer.weight.plain.tracked();
      trains_a_ = trains_a_ || adapter.a.tracked();
      outputs_ += size[0] + operands.zeros.outputs;
      inputs_ = size[1] + operands.zeros.inputs;
    }
    few_rows_ = takes_few_rows(group, leading(input).elements(), pass.context);
    if ((operands.padded_x || operands.padded_dy) && !few_rows_ && weights_.has_whole())
      padding_ = padding_for_ranks(adapters_.depth());
  }

  /// Whether a projection of so many rows can have these zeros.
  static bool takes_zeros(const layer_group& group, zero_padding zeros, i64 rows,
                          const pass_context& pass) {
    return projection_weights(group, zeros, true).has_whole() && !takes_few_rows(group, rows, pass);
  }

  i64 outputs() const { return outputs_; }
  i64 padding() const { return padding_; }
  const stacked_adapters& adapters() const { return adapters_; }

  array allocate_input(i64 rows) const {
    return allocate_padded(*place_, type_, rows, inputs_, x_padding());
  }

  /// Whether `parameter_gradients` needs x, or at least its masked copies.
  bool needs_input() const { return trains_weight_ || trains_a_ || (adapted() && !reduced_); }
  bool needs_only_dropped() const { return adapters_.drops() && !trains_weight_; }

  /// `dropped` holds the adapters' masked copies of x, if the caller has made them.
  BERTH_LAZY void forward(gradient_buffer y, const array& x, std::vector<array> dropped = {}) {
    add_biases(y);
    const array whole = few_rows_ ? array{} : acquire_whole();
    const i64 depth = x_padding();
    if (adapted()) {
      stack_adapters(padding_ > 0 ? whole : array{});
      reduce(depth > 0 ? padding_of(x, depth) : narrow(x.extents[0]), x, dropped);
      dropped.clear();
    }
    if (adapted() && depth == 0) {
      multiply_into(y.data, reduced_, transposed(adapters_.b()), 1, y.beta());
      y.accumulate = true;
    }
    if (few_rows_) return decoding_->multiply(y.data, y.accumulate, x, weights_.stored(), nullptr);
    if (whole) {
      return multiply_into(y.data, with_padding(x, depth), transposed(with_padding(whole, depth)),
                           1, y.beta());
    }
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      multiply_into(layers_[i].columns_of(y.data), x, transposed(weights_.acquire(i, type_)), 1,
                    y.beta());
    }
  }

  /// Replaces `forward` where only the backward pass is wanted.
  BERTH_LAZY void skip_forward() {
    if (adapted()) stack_adapters({});
  }

  /// After `forward`, frees x, in whose padding `reduced` may lie.
  void release_input() {
    if (x_padding() > 0 && recording()) reduced_ = copied(reduced_, type_);
  }

  /// `dy` stays in use until both `input_gradient`, if wanted, and `parameter_gradients` are done.
  void start_backward(const array& dy) {
    dy_ = dy;
    if (!adapted()) return;
    d_reduced_ = dy_padding() > 0 ? padding_of(dy, padding_) : narrow(dy.extents[0]);
    multiply_into(d_reduced_, dy, adapters_.b());
  }

  BERTH_LAZY void input_gradient(gradient_buffer dx) const {
    const i64 depth = adapters_.drops() ? 0 : dy_padding();
    if (adapted() && depth == 0) {
      adapters_.input_gradient(dx, d_reduced_);
      dx.accumulate = true;
    }
    if (const array whole = acquire_whole()) {
      // Another pass may have stacked another A there since.
      if (depth > 0 && (!weights_.resident() || whole.memory->version() != stacked_version_))
        assign(sliced(whole, 0, outputs_, depth), adapters_.a());
      return multiply_into(dx.data, with_padding(dy_, depth), sliced(whole, 0, 0, outputs_ + depth),
                           1, dx.beta());
    }
    for (std::size_t i = 0; i < layers_.size(); ++i) {
      multiply_into(dx.data, layers_[i].columns_of(dy_), weights_.acquire(i, type_), 1, dx.beta());
      dx.accumulate = true;
    }
  }

  BERTH_LAZY void parameter_gradients(gradient_sink& inputs, const array& x,
                                      std::vector<array> dropped = {}) {
    for (const part& layer : layers_) {
      const array dy = layer.columns_of(dy_);
      if (inputs.wants(layer.input + of_bias))
        inputs.add(layer.input + of_bias, sum_to(dy, {layer.outputs}));
      add_gemm(inputs, layer.input + of_weight, transposed(dy), x);
    }
    if (!adapted()) return;
    if (!reduced_) reduce(narrow(dy_.extents[0]), x, dropped);
    adapters_.b_gradients(inputs, dy_, std::exchange(reduced_, {}));
    if (!adapters_.wants_a(inputs)) return;
    if (dropped.empty()) dropped = adapters_.dropped_from(x);
    adapters_.a_gradients(inputs, d_reduced_, x, dropped);
  }

  /// After `start_backward`, all gradients for an x that is the node's input of that index.
  BERTH_LAZY void backward(gradient_sink& inputs, std::size_t input, const array& x) {
    if (inputs.wants(input)) {
      const gradient_buffer dx = inputs.buffer(input);
      input_gradient({as_rows(dx.data), dx.accumulate});
    }
    parameter_gradients(inputs, x);
  }

  void end_backward() { dy_ = d_reduced_ = {}; }

 private:
  /// A layer's inputs of the node, from its first.
  enum : std::uint8_t { of_weight, of_bias, of_a };

  struct part {
    array bias;
    i64 first_output, outputs;
    std::size_t input;

    array columns_of(const array& y) const { return sliced(y, 1, first_output, outputs); }
  };

  /// Whether so many rows go to the kernels for decoding.
  static bool takes_few_rows(const layer_group& group, i64 rows, const pass_context& pass) {
    if (decoding_state::of(pass) == nullptr) return false;
    const auto quantized = [](const linear_data& layer) { return layer.weight.packed != nullptr; };
    const decoding_tuning& limits = group[0].weight.place().tuning().decoding;
    return rows <=
           (std::ranges::any_of(group, quantized) ? limits.quantized_rows : limits.plain_rows);
  }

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
  i64 x_padding() const { return operands_.padded_x ? padding_ : 0; }
  i64 dy_padding() const { return operands_.padded_dy ? padding_ : 0; }
  array narrow(i64 rows) const { return allocate(*place_, type_, {rows, adapters_.depth()}); }

  array acquire_whole() const {
    if (!weights_.has_whole()) return {};
    return weights_.acquire_whole(type_, {outputs_, inputs_, padding_, operands_.zeros});
  }

  /// Stacks the adapters, and also writes them into the padding of `whole` if that is given.
  BERTH_LAZY void stack_adapters(const array& whole) {
    const array b_padding = whole ? padding_of(whole, padding_) : array{};
    if (decoding_ == nullptr) {
      adapters_.stack(*place_, type_, {outputs_, inputs_},
                      whole ? sliced(whole, 0, outputs_, padding_) : array{}, b_padding);
      if (whole) stacked_version_ = whole.memory->version();
      return;
    }
    adapters_.stack_cached(*decoding_, *place_, type_, {outputs_, inputs_});
    if (!whole) return;
    // A resident matrix keeps B in its padding from one token to the next.
    decoding_state::cached(weights_.resident() ? decoding_ : nullptr,
                           adapter_key("B in the padding").add(adapters_.b()).add(b_padding), [&] {
                             assign(b_padding, adapters_.b());
                             return std::vector<array>{};
                           });
  }

  BERTH_LAZY void reduce(const array& to, const array& x, std::vector<array>& dropped) {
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
      if (const i64 zeros = operands_.zeros.outputs)
        map_into(sliced(y.data, 1, layer.first_output + layer.outputs, zeros), formula::copy, 0.0F);
    }
    y.accumulate = true;
  }

  device* place_;
  dtype type_;
  projection_operands operands_;
  projection_weights weights_;
  stacked_adapters adapters_;
  decoding_state* decoding_;
  std::vector<part> layers_;
  i64 inputs_ = 0, outputs_ = 0, padding_ = 0;
  bool trains_weight_ = false, trains_a_ = false, few_rows_ = false;
  std::optional<u64> stacked_version_;  ///< of the resident matrix, when A was written below it
  array reduced_, dy_, d_reduced_;
};

}  // namespace berth::detail
