// A property: where the steps of a computation run changes neither its values nor its gradients.
#include <berth/berth.hpp>

#include <random>
#include <set>
#include <variant>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;
using std::int64_t;

namespace {

/// What a step may use. `x` and `y` have one shape of three axes, and values near 1.
template <class D>
struct step_inputs {
  tensor<float, D> x, y;
  int axis;
  int64_t length;            ///< of that axis
  tensor<int64_t, D> index;  ///< of that shape, with positions along the axis
  tensor<int64_t, D> list;   ///< `length` such positions
  tensor<float, D> row;      ///< as long as the last axis
};

template <class D>
struct chain_step {
  std::string name;
  tensor<float, D> (*run)(const step_inputs<D>&);
};

#define STEP(...)                                                       \
  chain_step<D> {                                                       \
    #__VA_ARGS__, [](const step_inputs<D>& given) -> tensor<float, D> { \
      const auto& [x, y, axis, length, index, list, row] = given;       \
      return __VA_ARGS__;                                               \
    }                                                                   \
  }

template <class D>
std::vector<chain_step<D>> chain_steps() {
  return {
      STEP(x + y),
      STEP(x - y * x),
      STEP(x / (abs(y) + 1)),
      STEP(minimum(x, y) + maximum(x, 0.25F)),
      STEP(where((x < y) | !isfinite(x), x, -y)),
      STEP(exp(clamp(x, -1, 1))),
      STEP(log(pow(x, 2) + 1)),
      STEP(sqrt(sigmoid(x))),
      STEP(rsqrt(relu(x) + 1)),
      STEP(sin(x) * cos(y)),
      STEP(gelu(x) + gelu_tanh(y)),
      STEP(swiglu(x, silu(y))),
      STEP(dropout(x, 0.25F, 7)),
      STEP(softmax(x, axis)),
      STEP(log_softmax(x, axis)),
      STEP(sum(x, axis) / 2),
      STEP(y + mean(x, {0, 2}, keep_axis)),
      STEP(amax(x, axis) - amin(y, axis)),
      STEP(logsumexp(x, axis)),
      STEP(y * variance(x, {axis, (axis + 1) % 3}, keep_axis, {.correction = 0})),
      STEP(cumsum(x, axis)),
      STEP(sort(x, axis).values),
      STEP(topk(x, (length + 1) / 2, axis).values),
      STEP(gather(y, axis, sort(x, axis, sort_order::descending).indices) + x),
      STEP(gather(x, axis, index)),
      STEP(index_select(x, axis, list)),
      STEP(index_add(x, axis, list, y)),
      STEP(x * one_hot<float>(argmax(y), y.shape()[-1])),
      STEP(permute(x, {2, 0, 1})),
      STEP(transpose(x, axis, 0)),
      STEP(contiguous(slice(x, axis, length / 2, length))),
      STEP(split(concatenate(x, y, axis), axis, {1, 2 * length - 1})[1]),
      STEP(mean(stack(x, clone(y), axis), -1)),
      STEP(pad(x, axis, 1, 2, 0.5F)),
      STEP(expand(squeeze(unsqueeze(row, 0), 0), x.shape()) * x),
      STEP(matmul(x, transpose(y))),
      STEP(matmul_transposed(x, reshape(y, {-1, y.shape()[-1]}))),
      STEP(embed(reshape(transpose(x, 0, axis), {length, -1}), list)),
      STEP(rms_normalize(x, row, 0.1F)),
      STEP(layer_normalize(x, row, -row, 0.1F)),
      STEP(causal_attention(x, y, x)),
      STEP(scaled_dot_product_attention(x, y, x, {.window = 2, .softcap = 3})),
      STEP(x * cross_entropy(transpose(y, axis, -1), amax(transpose(index, axis, -1), -1))),
  };
}

/// Runs the chain that a seed gives, with each step on `A` or `B` as the seed says.
template <class A, class B>
class random_chain {
 public:
  explicit random_chain(std::uint64_t seed) : random_(seed) {
    values_.push_back(new_leaf<0, A>({2 + below(2), 2 + below(4), 2 + below(9)}));
    for (int i = 0; i < 10; ++i)
      values_.push_back(below(2) == 0 ? next_value<0, A>() : next_value<1, B>());
    // Every value counts, so that a gradient reaches each by several ways.
    auto loss = zeros<float, A>({});
    for (const value& each : values_) {
      const auto x = on<A>(each);
      loss += sum(x * random_normal<float, A>(x.shape(), random_()));
    }
    backward(loss);
  }

  const std::vector<std::string>& names() const { return names_; }

  std::vector<double> values() const {
    return joined(values_, [](const auto& x) { return values_of(x); });
  }
  std::vector<double> gradients() const {
    return joined(leaves_, [](const auto& x) { return values_of(x.grad()); });
  }

 private:
  using value = std::variant<tensor<float, A>, tensor<float, B>>;

  int64_t below(int64_t bound) {
    return static_cast<int64_t>(random_() % static_cast<std::uint64_t>(bound));
  }

  template <class List>
  const auto& one_of(const List& list) {
    return list[random_() % list.size()];
  }

  template <class D>
  static tensor<float, D> on(const value& x) {
    return std::visit([](const auto& held) { return transfer<D>(held); }, x);
  }

  template <class Read>
  static std::vector<double> joined(const std::vector<value>& list, Read read) {
    std::vector<double> all;
    for (const value& each : list) {
      for (const double number : std::visit(read, each)) all.push_back(number);
    }
    return all;
  }

  template <std::size_t Side, class D>
  value new_leaf(const shape& extents) {
    return leaves_.emplace_back(std::in_place_index<Side>,
                                trainable(random_normal<float, D>(extents, random_())));
  }

  template <class D>
  tensor<int64_t, D> positions(const shape& extents, int64_t bound) {
    std::vector<int64_t> list(static_cast<std::size_t>(extents.elements()));
    for (int64_t& position : list) position = below(bound);
    return from_vector<int64_t, D>(list, extents);
  }

  template <std::size_t Side, class D>
  value next_value() {
    const auto x = on<D>(values_.back());
    const auto earlier = reshape(on<D>(one_of(values_)), {-1});
    const auto y = below(3) == 0
                       ? on<D>(new_leaf<1 - Side, std::conditional_t<Side, A, B>>(x.shape()))
                       : reshape(index_select(earlier, 0, positions<D>({x.size()}, earlier.size())),
                                 x.shape());
    const auto axis = static_cast<int>(below(3));
    const int64_t length = x.shape()[axis];
    const auto steps = chain_steps<D>();
    const chain_step<D>& step = one_of(steps);
    names_.push_back(step.name);
    auto result = step.run({.x = x,
                            .y = tanh(y),
                            .axis = axis,
                            .length = length,
                            .index = positions<D>(x.shape(), length),
                            .list = positions<D>({length}, length),
                            .row = on<D>(new_leaf<Side, D>({x.shape()[-1]}))});
    if (result.rank() < 3) result = unsqueeze(result, below(3));
    for (int each = 0; each < 3; ++each)
      result = slice(result, each, 0, std::min<int64_t>(result.shape()[each], 12));
    return value(std::in_place_index<Side>, below(2) == 0 ? result : tanh(result));
  }

  std::mt19937_64 random_;
  std::vector<value> values_, leaves_;
  std::vector<std::string> names_;
};

}  // namespace

DEVICE_TEST("random chains of operations give on two devices what they give on one") {
  std::set<std::string> used;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const random_chain<D, D> alone(seed);
    const random_chain<D, Other> across_devices(seed);
    std::string steps;
    for (const std::string& name : across_devices.names()) steps += "\n  " + name;
    INFO("seed ", seed, steps);
    used.insert(across_devices.names().begin(), across_devices.names().end());
    // Not the same bits: a transfer makes a view dense, and groups the sums of gradients anew.
    CHECK(relative_error(across_devices.values(), alone.values()) < 1e-6);
    const std::vector<double> gradients = alone.gradients();
    CHECK(relative_error(across_devices.gradients(), gradients) < 1e-5);
    CHECK(largest_error(gradients, std::vector<double>(gradients.size())) > 0.1);
  }
  CHECK(used.size() == chain_steps<D>().size());
}
