// linear_divergence and the losses' entropy, against their definitions in float64.
#include <berth/berth.hpp>

#include <numeric>

#include "batch.hpp"

using namespace berth;
using namespace testing;
using namespace testing::losses;

namespace {

constexpr float minus_infinity = -std::numeric_limits<float>::infinity();

/// One model's hidden states and head, in float64.
struct exact_side {
  numbers hidden, head, bias;
  std::size_t depth;
  double softcap;

  template <class T, class D>
  exact_side(const batch<T, D>& given, const detail::bias_option<D>& offsets, double cap)
      : hidden(numbers_of(given.hidden)),
        head(numbers_of(given.weight)),
        bias(static_cast<std::size_t>(given.weight.shape()[0])),
        depth(static_cast<std::size_t>(given.hidden.shape()[-1])),
        softcap(cap) {
    if (offsets.data) bias = numbers_of(detail::access::make<float, D>(offsets.data));
  }

  numbers logits(std::size_t row) const {
    numbers z = bias;
    for (std::size_t c = 0; c < z.size(); ++c) {
      for (std::size_t k = 0; k < depth; ++k) z[c] += hidden[row * depth + k] * head[c * depth + k];
      if (softcap != 0) z[c] = softcap * std::tanh(z[c] / softcap);
    }
    return z;
  }
};

numbers exact_softmax(numbers z, double temperature) {
  const double top = std::ranges::max(z);
  for (double& each : z) each = std::exp((each - top) / temperature);
  const double total = std::accumulate(z.begin(), z.end(), 0.0);
  for (double& each : z) each /= total;
  return z;
}

double exact_kl(const numbers& p, const numbers& q) {
  double total = 0;
  for (std::size_t c = 0; c < p.size(); ++c) total += p[c] == 0 ? 0 : p[c] * std::log(p[c] / q[c]);
  return total;
}

/// A token's divergence. `slope` gets its derivative by each of the student's probabilities.
double exact_divergence(const numbers& s, const numbers& t, double beta, numbers& slope) {
  numbers mixture = s;
  for (std::size_t c = 0; c < s.size(); ++c) {
    mixture[c] = beta * t[c] + (1 - beta) * s[c];
    if (s[c] == 0)
      slope[c] = 0;
    else if (beta == 0)
      slope[c] = -t[c] / s[c];
    else
      slope[c] = beta == 1 ? std::log(s[c] / t[c]) : (1 - beta) * std::log(s[c] / mixture[c]);
  }
  if (beta == 0 || beta == 1) return beta == 0 ? exact_kl(t, s) : exact_kl(s, t);
  return beta * exact_kl(t, mixture) + (1 - beta) * exact_kl(s, mixture);
}

/// Each token's loss, and the gradients of their sum as `batch::take_gradients` lists them.
template <class T, class U, class D>
std::pair<numbers, numbers> exact_losses(const batch<T, D>& student, const batch<U, D>& teacher,
                                         const divergence_options<D>& options) {
  const exact_side own(student, options.bias, options.softcap);
  const exact_side theirs(teacher, options.teacher_bias, options.teacher_softcap);
  const auto labels = to_vector(student.labels);
  const double share = options.cross_entropy_share;
  numbers values(labels.size()), gradients(own.hidden.size() + own.head.size());
  for (std::size_t row = 0; row < labels.size(); ++row) {
    if (labels[row] < 0) continue;
    const auto label = static_cast<std::size_t>(labels[row]);
    const numbers z = own.logits(row), s = exact_softmax(z, options.temperature),
                  hard = exact_softmax(z, 1);
    numbers slope = s;
    values[row] =
        (1 - share) * exact_divergence(s, exact_softmax(theirs.logits(row), options.temperature),
                                       options.beta, slope);
    if (share != 0) values[row] -= share * std::log(hard[label]);
    const double mean_slope = std::inner_product(s.begin(), s.end(), slope.begin(), 0.0);
    for (std::size_t c = 0; c < z.size(); ++c) {
      double dz = (1 - share) * s[c] * (slope[c] - mean_slope) / options.temperature +
                  share * (hard[c] - (c == label ? 1 : 0));
      if (own.softcap != 0) dz *= 1 - z[c] * z[c] / (own.softcap * own.softcap);
      for (std::size_t k = 0; k < own.depth; ++k) {
        gradients[row * own.depth + k] += dz * own.head[c * own.depth + k];
        gradients[own.hidden.size() + c * own.depth + k] += dz * own.hidden[row * own.depth + k];
      }
    }
  }
  return {values, gradients};
}

/// A student whose logits have this deviation, and a wider teacher whose logits are near them.
template <class T, class U, class D>
struct lesson {
  batch<T, D> student{6, 131, 8};
  batch<U, D> teacher{6, 131, 4};

  explicit lesson(float deviation = 3) {
    student.weight = trainable(detach(student.weight) * (deviation / 3));
    const auto widened = [](const auto& own, const auto& more) {
      return trainable(detach(concatenate(cast<U>(own), more, 1)));
    };
    teacher.hidden = widened(student.hidden, teacher.hidden);
    teacher.weight = widened(student.weight, teacher.weight * (std::min(deviation, 3.0F) / 3));
  }

  tensor<float, D> loss(const divergence_options<D>& options = {}) const {
    return linear_divergence(student.hidden, student.weight, teacher.hidden, teacher.weight,
                             student.labels, options);
  }

  void check(divergence_options<D> options, double tolerance) const {
    CAPTURE(options.beta);
    const auto [values, gradients] = exact_losses(student, teacher, options);
    for (const reduction how : {reduction::none, reduction::sum}) {
      options.reduction = how;
      const auto got = loss(options);
      const numbers total{std::accumulate(values.begin(), values.end(), 0.0)};
      CHECK(relative_error(numbers_of(got), how == reduction::none ? values : total) < tolerance);
      backward(sum(got));
      CHECK(relative_error(student.take_gradients(), gradients) < tolerance);
    }
  }
};

constexpr std::array betas{0.0F, 0.1F, 0.5F, 0.9F, 1.0F};

}  // namespace

DEVICE_TEST("the divergence agrees with float64 at each beta, from flat to confident") {
  for (const float deviation : {0.1F, 3.0F, 30.0F}) {
    CAPTURE(deviation);
    const lesson<float, float, D> given(deviation);
    for (const float beta : betas) given.check({.beta = beta}, 5e-5);
    CHECK(std::ranges::max(numbers_of(abs(given.teacher.hidden.grad()))) == 0);
  }
  lesson<bf16, f16, D>(1).check({.beta = 0.5F}, 1e-2);
  lesson<f16, float, D>(1).check({.beta = 1}, 2e-3);
}

DEVICE_TEST("where two confident models disagree, the Jensen-Shannon divergence saturates") {
  lesson<float, float, D> given(30);
  given.teacher.hidden = -given.teacher.hidden;
  for (const float beta : {0.0F, 1.0F}) given.check({.beta = beta}, 5e-5);
  const auto loss = given.loss({.beta = 0.5F});
  CHECK(to_scalar(loss) == doctest::Approx(std::log(2.0)));
  backward(loss);
  // The gradient vanishes, so only its absolute error has a meaning.
  CHECK(largest_error(given.student.take_gradients(), numbers(6 * 8 + 131 * 8)) < 1e-6);
}

DEVICE_TEST("the divergence takes a temperature, softcaps, biases and a share of cross-entropy") {
  const lesson<float, float, D> given;
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    given.check({.beta = beta,
                 .temperature = 2.5F,
                 .cross_entropy_share = 0.25F,
                 .softcap = 4,
                 .teacher_softcap = 6,
                 .bias = random_normal<float, D>({131}, 5),
                 .teacher_bias = random_normal<float, D>({131}, 6),
                 .counted_rows = 4,
                 .workspace_bytes = 4096},
                1e-5);
  }
  CHECK(to_scalar(given.loss({.cross_entropy_share = 1})) ==
        doctest::Approx(to_scalar(given.student.fused())));
}

DEVICE_TEST("logits of -infinity give the divergence that the definition has") {
  const lesson<float, float, D> given;
  const auto classes = arange<std::int64_t, D>(131);
  const auto first = [&](int count) {
    return where(classes < count, minus_infinity, zeros<float, D>({}));
  };
  for (const float beta : betas) {
    given.check({.beta = beta, .bias = first(70), .teacher_bias = first(70)}, 1e-5);
    if (beta != 1) given.check({.beta = beta, .teacher_bias = first(70)}, 1e-5);
    if (beta != 0) given.check({.beta = beta, .bias = first(70)}, 1e-5);
  }
  CHECK(to_scalar(given.loss({.bias = first(70)})) == -minus_infinity);
  CHECK(to_scalar(given.loss({.beta = 1, .teacher_bias = first(70)})) == -minus_infinity);
}

DEVICE_TEST("a model's divergence from itself is 0, and so is its gradient") {
  const batch<float, D> own;
  for (const float beta : betas) {
    const auto loss = linear_divergence(own.hidden, own.weight, own.hidden, own.weight, own.labels,
                                        {.beta = beta});
    CHECK(std::abs(to_scalar(loss)) < 1e-7);
    backward(loss);
    CHECK(largest_error(own.take_gradients(), numbers(12 * 8 + 300 * 8)) < 1e-7);
  }
}

DEVICE_TEST("the divergence counts, shifts and weighs tokens as the cross-entropy does") {
  const lesson<float, float, D> given;
  const auto weights = random_uniform<float, D>({6}, 3);
  const auto each = given.loss({.reduction = reduction::none});
  CHECK(to_scalar(given.loss()) == doctest::Approx(to_scalar(sum(each)) / 4));
  CHECK(to_scalar(given.loss({.n_items = 10, .token_weight = weights})) ==
        doctest::Approx(to_scalar(sum(each * weights)) / 10));
  lesson<float, float, D> shifted = given;
  shifted.student.labels = pad(slice(given.student.labels, 0, 1, 6), 0, 0, 1, -100);
  CHECK(to_scalar(given.loss({.cross_entropy_share = 0.5F, .shift = true})) ==
        to_scalar(shifted.loss({.cross_entropy_share = 0.5F})));
  shifted.student.labels = full<std::int64_t, D>({6}, -100);
  CHECK(to_scalar(shifted.loss()) == 0);
}

DEVICE_TEST("quantized heads, vocabulary shards and the graph-free form give the same divergence") {
  const batch<float, D> student(6, 131, 64), teacher(6, 131, 128);
  const auto packed = quantize(detach(teacher.weight), quant_format::nf4);
  const auto head = dequantize<float>(packed);
  const auto plain =
      linear_divergence(student.hidden, student.weight, teacher.hidden, head, student.labels,
                        {.beta = 0.3F, .temperature = 2, .cross_entropy_share = 0.5F});
  backward(plain);
  const numbers d_hidden = numbers_of(student.hidden.grad()),
                d_weight = numbers_of(student.weight.grad());

  const auto loss = zeros<float, D>({}), dx = zeros_like(student.hidden),
             dw = zeros_like(student.weight);
  linear_divergence_into(student.hidden, student.weight, teacher.hidden, packed, student.labels,
                         {.loss = loss, .d_input = dx, .d_weight = dw},
                         {.beta = 0.3F, .temperature = 2, .cross_entropy_share = 0.5F});
  CHECK(to_scalar(loss) == to_scalar(plain));
  CHECK(relative_error(numbers_of(dx), d_hidden) < 1e-6);
  CHECK(relative_error(numbers_of(dw), d_weight) < 1e-6);

  for (const std::vector<std::int64_t>& sizes :
       {std::vector<std::int64_t>{70, 61}, {0, 131}, {130, 1}}) {
    for (const reduction how : {reduction::mean, reduction::none}) {
      student.take_gradients();
      const auto parts = sum_on<D>(linear_divergence(
          replicate<D, Other>(student.hidden), shard<D, Other>(student.weight, 0, sizes),
          replicate<D, Other>(teacher.hidden), shard<D, Other>(head, 0, sizes),
          replicate<D, Other>(student.labels),
          {.beta = 0.3F, .temperature = 2, .cross_entropy_share = 0.5F, .reduction = how}));
      const auto whole = how == reduction::mean ? parts : sum(parts) / 4;
      backward(whole);
      CHECK(to_scalar(whole) == doctest::Approx(to_scalar(plain)));
      CHECK(relative_error(numbers_of(student.hidden.grad()), d_hidden) < 1e-5);
      CHECK(relative_error(numbers_of(student.weight.grad()), d_weight) < 1e-5);
    }
  }
}

TEST_CASE("the divergence holds neither side's logits at once") {
  using D = cpu<0>;
  const batch<float, D> student(2048, 4096, 8), teacher(2048, 4096, 16);
  const auto head = detach(student.weight);
  synchronize<D>();
  const std::size_t before = memory_usage<D>().in_use;
  reset_peak_memory<D>();
  backward(linear_divergence(student.hidden, head, teacher.hidden, teacher.weight, student.labels,
                             {.workspace_bytes = 4 << 20}));
  synchronize<D>();
  CHECK(memory_usage<D>().peak - before < 5 << 20);  // one side's logits are 32 MiB
}

TEST_CASE("the divergence names what does not fit") {
  using D = cpu<0>;
  lesson<float, float, D> given;
  check_usage_error([&] { given.loss({.beta = 1.5F}); }, {"linear_divergence", "beta 1.5"});
  check_usage_error([&] { given.loss({.temperature = 0}); }, {"temperature 0"});
  check_usage_error([&] { given.loss({.cross_entropy_share = -1}); }, {"cross_entropy_share -1"});
  given.teacher = batch<float, D>(6, 130, 12);
  check_usage_error([&] { given.loss(); }, {"130", "131", "vocabulary"});
  given.teacher = batch<float, D>(5, 131, 12);
  check_usage_error([&] { given.loss(); }, {"[6, 8]", "[5, 12]"});
}

DEVICE_TEST("token_log_probs gives each token's entropy, also over shards and with -infinity") {
  const batch<float, D> given(6, 131, 8);
  const auto bias = where(arange<std::int64_t, D>(131) < 70, minus_infinity, zeros<float, D>({}));
  const exact_side exact(given, {bias}, 0);
  numbers want;
  for (std::size_t row = 0; row < 6; ++row)
    want.push_back(-exact_kl(exact_softmax(exact.logits(row), 1), numbers(131, 1)));
  tensor<float, D> entropy;
  token_log_probs(given.hidden, given.weight, given.labels, {.bias = bias, .entropy = entropy});
  CHECK(relative_error(numbers_of(entropy), want) < 1e-5);
  replicated<float, D, Other> copies;
  token_log_probs(replicate<D, Other>(given.hidden), shard<D, Other>(given.weight, 0),
                  replicate<D, Other>(given.labels),
                  {.bias = shard<D, Other>(bias, 0), .entropy = copies});
  CHECK(relative_error(numbers_of(join_on<D>(copies)), want) < 1e-5);
}
