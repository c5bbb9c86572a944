// Convolution as GEMMs (im2col). The windows of a few samples are unfolded at a time, and again in
// the backward pass, so only the input is saved.
#pragma once

#include <berth/detail/backend/multiply.hpp>
#include <berth/detail/backend/reduce.hpp>
#include <berth/nn/conv.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

/// The geometry of a convolution over two axes.
class conv_pass {
 public:
  BERTH_LAZY conv_pass(const char* name, const shape& x, const shape& weight,
                       const conv_options& options)
      : options_(options), input_(x), weight_(weight) {
    const auto [stride, padding, dilation, groups] = options;
    const auto within = [](conv_sizes sizes, i64 least) {
      return smaller(sizes.height, sizes.width) >= least &&
             larger(sizes.height, sizes.width) <= INT32_MAX;
    };
    require(
        within(stride, 1) && within(dilation, 1) && within(padding, 0) && within(groups, 1), name,
        ": stride, dilation and groups must be at least 1, padding at least 0, and all below 2^31");
    require(x[1] % groups == 0 && x[1] / groups == weight[1] && weight[0] % groups == 0, name, ": ",
            x[1], " input channels in ", groups, groups == 1 ? " group" : " groups",
            " do not fit a weight with ", weight[0], " outputs of ", weight[1], " inputs each");
    const auto outputs = [&](int axis, i64 step, i64 margin, i64 gap) {
      const i64 length = x[axis] + 2 * margin;
      require(weight[axis] >= 1 && length >= 1 && weight[axis] - 1 <= (length - 1) / gap, name,
              ": a kernel of ", weight[axis], " with a dilation of ", gap, " does not fit ", length,
              " padded inputs");
      return (length - 1 - (weight[axis] - 1) * gap) / step + 1;
    };
    output_ = {x[0], weight[0], outputs(2, stride.height, padding.height, dilation.height),
               outputs(3, stride.width, padding.width, dilation.width)};
    constexpr i64 most_unfolded = i64{1} << 24;
    samples_ = larger<i64>(most_unfolded / larger<i64>(shape{larger(x[1], weight[0]), weight[2],
                                                             weight[3], output_[2], output_[3]}
                                                           .elements(),
                                                       1),
                           1);
  }

  BERTH_LAZY array forward(const array& x, const array& weight, const array& bias) const {
    array y = allocate(x.place(), x.type, output_);
    for (i64 first = 0; first < input_[0]; first += samples_) {
      const array own = transposed(chunk(y, first), 0, 1), columns = unfolded(chunk(x, first));
      const array sums = allocate(x.place(), dtype::f32, own.extents);
      multiply_into(by_group(sums), by_group(weight), columns);
      if (bias)
        map_into(own, formula::add, sums, reshaped(bias, {output_[1], 1, 1, 1}));
      else
        assign(own, sums);
    }
    return y;
  }

  /// The node's inputs are x, the weight and the bias.
  BERTH_LAZY void backward(const array& x, const array& weight, const array& dy,
                           gradient_sink& inputs) const {
    device& place = dy.place();
    const array dx = inputs.wants(0) ? allocate(place, dy.type, input_) : array{};
    const array d_weight = inputs.wants(1) ? filled(place, dtype::f32, weight_, 0.0F) : array{};
    for (i64 first = 0; first < input_[0] && (dx || d_weight); first += samples_) {
      const array own = by_group(as_dense(transposed(chunk(dy, first), 0, 1)));
      if (d_weight)
        multiply_into(by_group(d_weight), own, transposed(unfolded(chunk(x, first))), 1, 1);
      if (dx) fold_into(chunk(dx, first), multiply(transposed(by_group(weight)), own));
    }
    inputs.add(0, dx);
    inputs.add(1, d_weight);
    if (inputs.wants(2)) inputs.add(2, reshaped(sum_to(dy, {output_[1], 1, 1}), {output_[1]}));
  }

 private:
  array chunk(const array& x, i64 first) const {
    return sliced(x, 0, first, smaller(samples_, input_[0] - first));
  }

  /// [channels, ...] as [groups, a group's channels, the rest].
  array by_group(const array& x) const {
    return reshaped(x, {options_.groups, x.extents[0] / options_.groups,
                        axes(x.extents, 1, x.rank()).elements()});
  }

  array padded_zeros(device& place, dtype type, i64 samples) const {
    return filled(place, type,
                  {samples, input_[1], input_[2] + 2 * options_.padding.height,
                   input_[3] + 2 * options_.padding.width},
                  0.0F);
  }

  array interior(const array& padded) const {
    return sliced(sliced(padded, 2, options_.padding.height, input_[2]), 3, options_.padding.width,
                  input_[3]);
  }

  /// An overlapping view: [channels, kernel's height and width, samples, output's height and
  /// width].
  array windows(array padded) const {
    const shape from = padded.strides;
    padded.extents = {input_[1], weight_[2], weight_[3], padded.extents[0], output_[2], output_[3]};
    padded.strides = {
        from[1], from[2] * options_.dilation.height, from[3] * options_.dilation.width,
        from[0], from[2] * options_.stride.height,   from[3] * options_.stride.width};
    return padded;
  }

  /// [groups, a group's inputs of one window, windows]
  array unfolded(const array& x) const {
    const array padded = padded_zeros(x.place(), x.type, x.extents[0]);
    assign(interior(padded), x);
    return reshaped(
        copied(windows(padded), x.type),
        {options_.groups, axes(weight_, 1, 4).elements(), x.extents[0] * output_[2] * output_[3]});
  }

  /// The adjoint of `unfolded`. The windows of one tap do not overlap, so each tap is one launch.
  void fold_into(const array& dx, const array& columns) const {
    const array padded = padded_zeros(dx.place(), dtype::f32, dx.extents[0]);
    const array sums = windows(padded), terms = reshaped(columns, sums.extents);
    for (i64 tap = 0; tap < weight_[2] * weight_[3]; ++tap) {
      const auto at_tap = [&](const array& x) {
        return sliced(sliced(x, 1, tap / weight_[3], 1), 2, tap % weight_[3], 1);
      };
      map_into(at_tap(sums), formula::add, at_tap(sums), at_tap(terms));
    }
    assign(dx, interior(padded));
  }

  conv_options options_;
  shape input_, weight_, output_;
  i64 samples_ = 1;  ///< in a chunk
};

BERTH_OUT_OF_LINE variable conv_variable(int spatial_axes, const variable& x,
                                         const variable& weight, const variable& bias,
                                         conv_options options) {
  const bool flat = spatial_axes == 1;
  const char* name = flat ? "conv1d" : "conv2d";
  const shape &given = x.value.extents, &kernel = weight.value.extents;
  const bool batched = given.rank() == spatial_axes + 2;
  require(kernel.rank() == spatial_axes + 2 && (batched || given.rank() == spatial_axes + 1), name,
          ": the shapes ", given, " and ", kernel, " are not ",
          flat ? "[batch, in, length] and [out, in, taps]"
               : "[batch, in, height, width] and [out, in, height, width]");
  require(!bias || bias.value.extents == shape{kernel[0]}, name, ": the bias has shape ",
          bias.value.extents, ", not ", shape{kernel[0]});
  if (flat) {
    for (const conv_sizes each : {options.stride, options.padding, options.dilation})
      require(each.height == each.width,
              "conv1d: stride, padding and dilation are one number each");
    options.padding.height = 0;
  }
  const auto with_height = [&](const variable& v) {
    return flat ? unsqueeze_variable(name, v, -2) : v;
  };
  const variable input = with_height(batched ? x : unsqueeze_variable(name, x, 0)),
                 taps = with_height(weight);
  const conv_pass pass(name, input.value.extents, taps.value.extents, options);
  variable y = record(
      name, pass.forward(input.value, taps.value, bias.value),
      {input.origin, taps.origin, bias.origin},
      [pass, kept = saved(taps.origin ? input.value : array{}), own = saved(taps.value)](
          const array& dy, gradient_sink& inputs) { pass.backward(*kept, *own, dy, inputs); });
  if (flat) y = squeeze_variable(y, -2);
  return batched ? y : squeeze_variable(y, 0);
}

}  // namespace berth::detail
