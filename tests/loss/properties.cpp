// The losses against the float64 reference, over seeded shapes, options and routes.
#include <random>

#include "batch.hpp"
#include "reference.hpp"

#include <berth/detail/backend/kernels/epilogue.hpp>

namespace {

using namespace berth;
using namespace testing;
using testing::losses::batch;

class draws {
 public:
  explicit draws(unsigned seed) : engine_(seed) {}

  bool chance(double p) { return std::bernoulli_distribution(p)(engine_); }
  std::int64_t below(std::int64_t limit) {
    return std::uniform_int_distribution<std::int64_t>(0, limit - 1)(engine_);
  }
  std::int64_t among(const std::vector<std::int64_t>& values) {
    return values[static_cast<std::size_t>(below(std::ssize(values)))];
  }

  /// Values that bf16 and f16 both hold exactly.
  numbers normal(std::int64_t count, double deviation, double mean = 0) {
    numbers out(static_cast<std::size_t>(count));
    for (double& x : out)
      x = f16(bf16(static_cast<float>(std::normal_distribution(mean, deviation)(engine_))));
    return out;
  }

  /// Logits of the given deviation. A depth of 0 means that they are given.
  loss_case plain(std::int64_t sequences, std::int64_t length, std::int64_t vocabulary,
                  std::int64_t depth, double deviation = 3) {
    loss_case c;
    c.batch = sequences;
    c.length = length;
    c.vocabulary = vocabulary;
    c.depth = depth;
    c.input = depth == 0 ? normal(sequences * length * vocabulary, deviation)
                         : normal(sequences * length * depth, 1);
    if (depth != 0)
      c.weight = normal(vocabulary * depth, deviation / std::sqrt(static_cast<double>(depth)));
    for (std::int64_t t = 0; t < sequences * length; ++t)
      c.labels.push_back(chance(0.15) ? vocabulary - 1 : below(vocabulary));
    return c;
  }

  void ignore_some(loss_case& c, double share) {
    for (auto& label : c.labels) label = chance(share) ? c.ignore_index : label;
  }

  loss_case mixed() {
    loss_case c = plain(among({0, 1, 1, 2, 3}), among({1, 2, 7, 19}),
                        among({1, 2, 13, 256, 257, 769, 2053}), among({0, 0, 1, 13, 64, 67}), 2);
    const std::int64_t tokens = c.batch * c.length;
    c.reduction = static_cast<reduction>(below(3));
    c.ignore_index = among({-100, -100, -1, 1});
    ignore_some(c, chance(0.5) ? 0.4 : 0);
    c.shift = chance(0.4);
    if (c.reduction == reduction::mean && chance(0.4)) c.n_items = 1 + below(50);
    if (chance(0.25)) c.smoothing = 0.125;
    if (chance(0.3)) c.z_loss = 0.015625;
    if (chance(0.25)) c.softcap = 4;
    if (chance(0.3)) c.logit_scale = chance(0.8) ? 0.75 : -1.25;
    if (chance(0.25)) c.bias = normal(c.vocabulary, 1);
    if (chance(0.3)) c.class_weight = normal(c.vocabulary, 0.2, 1.5);
    if (chance(0.3)) c.token_weight = normal(tokens, 1);
    if (chance(0.6)) c.upstream = normal(c.reduction == reduction::none ? tokens : 1, 1, 0.5);
    return c;
  }

 private:
  std::mt19937 engine_;
};

/// Passes if the error is small beside the expected values, or beside 1 for values near 0.
void check_close(const char* what, const numbers& got, const numbers& want, double tolerance,
                 double unit = 1) {
  const double size = std::max(unit, largest_finite(want));
  INFO(std::string(what));
  CHECK(largest_error(got, want) <= tolerance * size);
}

void check_against(const loss_result& got, const loss_result& want, const loss_route& route,
                   double tolerance) {
  check_close("loss", got.loss, want.loss, tolerance);
  check_close("d_input", got.d_input, want.d_input, tolerance, 0.05);
  if (!route.frozen) check_close("d_weight", got.d_weight, want.d_weight, tolerance, 0.05);
  if (!route.frozen) check_close("d_bias", got.d_bias, want.d_bias, tolerance, 0.05);
  if (route.describe) check_close("lse", got.lse, want.lse, tolerance);
}

// The row pass rounds logits near 8 to 8 or 11 bits, which moves a probability by up to 3% or 0.4%.
double tolerance_of(dtype type) {
  return type == dtype::f32 ? 2e-5 : type == dtype::bf16 ? 4e-2 : 5e-3;
}

/// Skips the test if not.
bool has_real_gpu(std::size_t gib) {
  if (!is_simulated() && detail::device_for<gpu<0>>().available() >> 30 >= gib) return true;
  skip(detail::text("this needs a real GPU with ", gib, " GiB free"));
  return false;
}

bool has_tensor_core_epilogue() {
  const auto x = empty<bf16, gpu<0>>({8, 8});
  const detail::matrix_view rows{detail::access::of(x).value.read_unchecked(), 8};
  detail::device& place = detail::device_for<gpu<0>>();
  return place.backend().takes_epilogue(place,
                                        {.hidden = rows, .weight = rows, .depth = 8, .scale = 1});
}

/// bf16 against the same values in float, whose own error is a thousand times smaller.
template <class D>
void check_bf16(int64_t rows, int64_t vocabulary, int64_t depth, loss_path path, double d_hidden) {
  INFO(rows, " x ", depth, " x ", vocabulary);
  const wgmma_watch watch;
  const batch<bf16, D> b(rows, vocabulary, depth);
  const auto x = trainable(cast<float>(b.hidden));
  const auto w = trainable(cast<float>(b.weight));
  const auto want = linear_cross_entropy(x, w, b.labels);
  backward(want);
  const no_grad off;
  const auto distance = [](const tensor<float, D>& got, const tensor<float, D>& exact) {
    return std::sqrt(to_scalar(sum(pow(got - exact, 2))) / to_scalar(sum(pow(exact, 2))));
  };
  const auto loss = empty<float, D>({});
  const auto d_x = empty<bf16, D>(x.shape());
  const auto d_w = empty<float, D>(w.shape());
  linear_cross_entropy_into(b.hidden, b.weight, b.labels,
                            {.loss = loss, .d_input = d_x, .d_weight = d_w}, {.path = path});
  CHECK(distance(loss, want) < 1e-3);
  CHECK(distance(cast<float>(d_x), x.grad()) < d_hidden);
  CHECK(distance(d_w, w.grad()) < 3e-3);
  linear_cross_entropy_into(b.hidden, detach(b.weight), b.labels, {.d_input = d_x},
                            {.workspace_bytes = 128 << 20, .path = path});
  CHECK(distance(cast<float>(d_x), x.grad()) < d_hidden);
  if (Gpu<D> && path != loss_path::row_pass) watch.check_that_it_ran();
}

void check_real_shapes(loss_path path, double d_hidden) {
  for (const auto& [count, vocabulary, depth] : {std::array{8192, 128'256, 4096},
                                                 {8192, 256'000, 2304},
                                                 {8192, 151'936, 896},
                                                 {4999, 151'937, 904}}) {
    check_bf16<gpu<0>>(count, vocabulary, depth, path, d_hidden);
  }
}

/// The last rows of many give what they give alone, in one read and in two.
template <class D>
void check_last_rows(int64_t rows, int64_t vocabulary) {
  const auto labels = batch<float, D>(rows, vocabulary, 1).labels;
  const auto last = [rows](const auto& x) { return clone(slice(x, 0, rows - 4, rows)); };
  for (const bool describe : {false, true}) {
    const auto logits = random_normal<bf16, D>({rows, vocabulary}, 3, 0, 3);
    const auto alone = trainable(last(logits));
    const auto want = cross_entropy(alone, last(labels), {.reduction = reduction::none});
    backward(sum(want));
    tensor<float, D> lse;
    loss_options<D> options{.reduction = reduction::none};
    if (describe) options.lse = lse;
    const auto losses = empty<float, D>({rows});
    cross_entropy_into(logits, labels, {.loss = losses, .d_input = logits}, options);
    CHECK(relative_error(numbers_of(last(losses)), numbers_of(want)) < 1e-6);
    CHECK(relative_error(numbers_of(last(logits)), numbers_of(alone.grad())) < 4e-3);
  }
}

}  // namespace

DEVICE_TEST("random shapes, options and routes agree with float64") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    draws draw(seed);
    const loss_case c = draw.mixed();
    const loss_result want = reference_loss(c);
    const auto type = static_cast<dtype>(draw.among({0, 0, 1, 2}));
    loss_route route{
        .frozen = draw.chance(0.4), .graph_free = draw.chance(0.3), .strided = draw.chance(0.3)};
    if (c.fits_epilogue() && type != dtype::f16 && draw.chance(0.6))
      route.path = loss_path::epilogue;
    else
      route.describe = draw.chance(0.3);
    if (draw.chance(0.5)) route.counted_rows = want.counted + draw.among({0, 0, 2});
    if (draw.chance(0.6))
      route.workspace_bytes = static_cast<std::size_t>(draw.among({10'000, 40'000}));
    if (draw.chance(0.3)) route.loss_scale = 8;
    const loss_result got = run_loss<D>(type, c, route);
    check_against(got, want, route, tolerance_of(type));
    if (route.describe && type == dtype::f32) {
      CHECK(got.argmax == want.argmax);
      CHECK(got.accuracy == doctest::Approx(want.accuracy));
    }
  }
}

DEVICE_TEST("long rows agree with float64, also where they span several thread blocks") {
  // The last is too long for any cluster.
  const std::pair<std::int64_t, dtype> cases[] = {{32'003, dtype::f16},   {50'257, dtype::bf16},
                                                  {50'257, dtype::f32},   {151'936, dtype::f16},
                                                  {262'144, dtype::bf16}, {131'075, dtype::f32}};
  for (const auto& entry : cases) {
    const auto [vocabulary, type] = entry;
    CAPTURE(entry.first);
    CAPTURE(entry.second);
    loss_case c = draws(1).plain(1, 3, vocabulary, 0);
    c.labels = {vocabulary - 1, -100, 0};
    if (type != dtype::bf16) c.smoothing = 0.125;
    if (type == dtype::f16) c.softcap = 8;
    const loss_result want = reference_loss(c);
    const loss_result got = run_loss<D>(type, c, {.loss_scale = 1024});
    check_close("loss", got.loss, want.loss, 2e-6);
    CHECK(relative_error(got.d_input, want.d_input) < (type == dtype::f32    ? 1e-5
                                                       : type == dtype::bf16 ? 3e-3
                                                                             : 5e-4));
  }
}

DEVICE_TEST("whole tiles of -inf add nothing and get no gradient") {
  for (const dtype type : {dtype::f32, dtype::bf16, dtype::f16}) {
    for (const std::int64_t depth : {0, 16}) {
      loss_case c = draws(2).plain(1, 3, 40'000, depth, 2);
      c.labels = {33'000, 33'100, 33'511};
      c.softcap = type == dtype::f16 ? 6 : 0;
      if (depth != 0) c.bias.resize(40'000);
      numbers& masked = depth == 0 ? c.input : c.bias;
      for (std::size_t i = 0; i < masked.size(); ++i) {
        if (i % 40'000 < 33'000 || i % 40'000 >= 33'512) masked[i] = -HUGE_VAL;
      }
      const loss_result got = run_loss<D>(type, c, {});
      check_against(got, reference_loss(c), {}, tolerance_of(type));
      CHECK((depth == 0 ? got.d_input : got.d_bias)[100] == 0);
    }
  }
}

DEVICE_TEST("token losses of 50 to 500 keep their gradients on both paths") {
  draws draw(3);
  loss_case c = draw.plain(1, 24, 1500, 32, 1);
  c.reduction = reduction::none;
  // Each token has a feature of its own, which lifts two classes in different slabs by different
  // amounts.
  for (std::size_t t = 0; t < 24; ++t) {
    for (std::size_t k = 0; k < 24; ++k) c.input[t * 32 + k] = k == t ? 1 : 0;
    const double lift = t % 4 == 3 ? 1 : 52 + 20 * static_cast<double>(t);
    c.weight[(t % 2 == 0 ? 1400 + t : t) * 32 + t] = lift;
    c.weight[(700 + t) * 32 + t] = t % 3 == 0 ? lift - 2 : lift / 2;
    c.labels[t] = 300 + static_cast<std::int64_t>(t);
  }
  c.z_loss = 0x1p-10;
  const loss_result want = reference_loss(c);
  REQUIRE(*std::max_element(want.loss.begin(), want.loss.end()) > 490);
  for (const bool frozen : {false, true}) {
    CAPTURE(frozen);
    const loss_route route{
        .path = loss_path::epilogue, .frozen = frozen, .workspace_bytes = 24'000};
    check_against(run_loss<float, D>(c, route), want, route, 1e-4);
    check_against(run_loss<bf16, D>(c, route), want, route, 8e-3);
    check_against(run_loss<float, D>(c, {.path = loss_path::row_pass, .frozen = frozen}), want,
                  route, 1e-4);
  }
}

DEVICE_TEST("the epilogue's bf16 gradients are within 2e-3 of float64 for dX, and 3e-3 for dW") {
  const loss_case c = draws(4).plain(1, 32, 2053, 72);
  const loss_result want = reference_loss(c);
  const loss_result got = run_loss<bf16, D>(c, {.path = loss_path::epilogue});
  CHECK(relative_error(got.d_input, want.d_input) < 2e-3);
  CHECK(relative_error(got.d_weight, want.d_weight) < 3e-3);
}

// The row pass rounds the logits. That matters less where more classes share the probability, so
// the bound holds at a real vocabulary and not at a few thousand.
DEVICE_TEST("the row pass's bf16 gradients are within 3e-3 of float64 at a vocabulary of 128,256") {
  constexpr std::size_t depth = 16;
  loss_case c = draws(4).plain(1, 24, 128'256, depth);
  for (double& x : c.input) x = x < 0 ? -1 : 1;  // every row's logits have a deviation of 3
  const loss_result want = reference_loss(c);
  const loss_result got = run_loss<bf16, D>(c, {.path = loss_path::row_pass});
  CHECK(relative_error(got.d_input, want.d_input) < 3e-3);
  CHECK(relative_error(got.d_weight, want.d_weight) < 3e-3);
}

DEVICE_TEST("two runs give the same bits") {
  draws draw(7);
  for (const std::int64_t depth : {0, 24}) {
    loss_case c = draw.plain(2, 12, 2503, depth);
    draw.ignore_some(c, 0.3);
    for (const loss_path path : {loss_path::epilogue, loss_path::row_pass}) {
      if (depth == 0 && path == loss_path::epilogue) continue;
      const loss_route route{.path = path, .counted_rows = 23, .workspace_bytes = 60'000};
      const loss_result got = run_loss<bf16, D>(c, route);
      const loss_result again = run_loss<bf16, D>(c, route);
      CHECK((again.loss == got.loss && again.d_input == got.d_input &&
             again.d_weight == got.d_weight));
    }
  }
}

DEVICE_TEST(
    "rows that start anywhere in a cache line, and end just past a warp's span, are right") {
  for (const std::int64_t vocabulary : {1021, 2041, 2049, 4095}) {
    CAPTURE(vocabulary);
    loss_case c = draws(8).plain(1, 9, vocabulary, 0);
    c.labels[1] = 0;
    c.labels[4] = -100;
    const loss_result want = reference_loss(c);
    for (const dtype type : {dtype::f32, dtype::bf16}) {
      for (const bool strided : {false, true}) {
        const auto got = run_loss<D>(type, c, {.graph_free = true, .strided = strided});
        check_close("loss", got.loss, want.loss, 2e-6);
        // Element by element, since the small ones at the edges would not show in a norm.
        numbers ratios = got.d_input;
        for (std::size_t i = 0; i < ratios.size(); ++i)
          ratios[i] = ratios[i] == want.d_input[i] ? 1 : ratios[i] / want.d_input[i];
        check_close("d_input", ratios, numbers(ratios.size(), 1), type == dtype::f32 ? 1e-5 : 4e-3);
      }
    }
  }
}

DEVICE_TEST("an f16 gradient is scaled before it is rounded") {
  for (const std::int64_t depth : {0, 16}) {
    CAPTURE(depth);
    loss_case c = draws(5).plain(1, 8, 503, depth, 1);
    c.n_items = 1 << 24;  // every element of the unscaled gradient is below f16's smallest number
    CHECK(relative_error(run_loss<f16, D>(c, {.loss_scale = 0x1p26F}).d_input,
                         reference_loss(c).d_input) < 1e-3);
    c.upstream = {0x1p26};
    CHECK(relative_error(run_loss<f16, D>(c, {}).d_input, reference_loss(c).d_input) < 1e-3);
  }
}

DEVICE_TEST("with every label ignored, the loss and all gradients are exactly 0") {
  for (const std::int64_t depth : {0, 8}) {
    loss_case c = draws(6).plain(2, 3, 300, depth);
    c.labels.assign(6, -100);
    c.z_loss = 0.5;
    const loss_result want = reference_loss(c);
    for (const bool compact : {false, true}) {
      loss_route route{.counted_rows = compact ? 0 : 6};
      check_against(run_loss<bf16, D>(c, route), want, route, 0);
      route.path = depth == 0 ? loss_path::row_pass : loss_path::epilogue;
      route.graph_free = true;
      check_against(run_loss<bf16, D>(c, route), want, route, 0);
    }
  }
}

DEVICE_TEST("the last rows are addressed rightly, and tiles may hang over every edge") {
  check_last_rows<D>(9, 1031);
  check_bf16<D>(37, 523, 72, loss_path::epilogue, 2e-3);
}

// On the CPU the shapes would be slow under the sanitizers, and there are no tiles.
TEST_CASE("the epilogue is right on ragged shapes of several tiles" * doctest::test_suite("gpu")) {
  for (const auto& [count, vocabulary, depth] : {std::array{127, 257, 8},
                                                 {129, 511, 64},
                                                 {257, 383, 136},
                                                 {20, 1283, 328},
                                                 {2309, 259, 8}}) {
    check_bf16<gpu<0>>(count, vocabulary, depth, loss_path::epilogue, 2e-3);
  }
}

CONDITIONAL_GPU_TEST("more than 2^31 logits are addressed rightly") {
  if (has_real_gpu(6)) check_last_rows<gpu<0>>(16'404, 131'071);
}

CONDITIONAL_GPU_TEST("the row pass holds its bounds at real shapes") {
  if (has_real_gpu(24)) check_real_shapes(loss_path::row_pass, 3e-3);
}

CONDITIONAL_GPU_TEST("the epilogue holds its bounds at real shapes") {
  if (!has_tensor_core_epilogue()) return skip("this needs code for sm_90a, and such a GPU");
  if (has_real_gpu(24)) check_real_shapes(loss_path::automatic, 2e-3);
}
