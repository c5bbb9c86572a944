#include <berth/berth.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

template <class T, class D>
void give_gradient(const tensor<T, D>& weights, const tensor<float, D>& gradient) {
  backward(weights, gradient);
}

}  // namespace

DEVICE_TEST("AdamW follows its definition on every device") {
  const adamw_options options{
      .learning_rate = 0.05, .beta1 = 0.8, .epsilon = 1e-3, .weight_decay = 0.2};
  const auto large =
      trainable(random_normal<float, D>({20'011}, 1));  // several pieces of one launch
  const auto small = trainable(random_normal<float, D>({3}, 2));
  const auto far = trainable(random_normal<float, Other>({70}, 3));
  const auto unused = trainable(ones<float, Other>({2}));
  const auto all = [](const auto& a, const auto& b, const auto& c) {
    return values_of(concatenate(std::vector{a, b, transfer<D>(c)}));
  };
  adamw optimizer(parameters(boost::hana::make_tuple(small, large, far, unused)), options);

  std::vector<double> want = all(large, small, far);
  std::vector<double> first(want.size());
  std::vector<double> second(want.size());
  for (unsigned step = 1; step <= 4; ++step) {
    give_gradient(large, random_normal<float, D>(large.shape(), 10 + step));
    give_gradient(small, random_normal<float, D>(small.shape(), 20 + step));
    give_gradient(far, random_normal<float, Other>(far.shape(), 30 + step));
    const auto g = all(large.grad(), small.grad(), far.grad());
    optimizer.step();
    optimizer.zero_grad();
    for (std::size_t i = 0; i < want.size(); ++i) {
      first[i] = 0.8 * first[i] + 0.2 * g[i];
      second[i] = 0.999 * second[i] + 0.001 * g[i] * g[i];
      want[i] -=
          0.05 * (0.2 * want[i] + first[i] / (1 - std::pow(0.8, step)) /
                                      (std::sqrt(second[i] / (1 - std::pow(0.999, step))) + 1e-3));
    }
  }
  CHECK(largest_error(all(large, small, far), want) < 2e-6);
  CHECK(to_vector(unused) == std::vector<float>{1, 1});
  check_mentions(message_of([] { adamw({}); }), {"adamw", "no trainable"});
  check_mentions(message_of([&] { optimizer.set_learning_rate(-1); }), {"learning rate -1"});
}

DEVICE_TEST("updates too small for bf16 add up in the master weights") {
  const auto weights = trainable(ones<bf16, D>({2}));
  adamw optimizer(parameters(weights), {.learning_rate = 0x1p-11, .weight_decay = 0});
  give_gradient(weights, ones<float, D>({2}));
  for (int step = 0; step < 64; ++step) optimizer.step();
  CHECK(values_of(weights) == std::vector<double>(2, 1 - 0x1p-5));
}

DEVICE_TEST("clipping uses the norm over all devices") {
  const auto near = trainable(zeros<bf16, D>({9'000}));
  const auto far = trainable(zeros<float, Other>({1}));
  const parameter_list both = parameters(boost::hana::make_tuple(near, far));
  give_gradient(near, full<float, D>({9'000}, 1));
  give_gradient(far, full<float, Other>({1}, std::sqrt(1000.0F)));
  const auto earlier = near.grad();
  CHECK(to_scalar(clip_grad_norm<Other>(both, 200)) == doctest::Approx(100));
  CHECK(to_vector(near.grad()).back() == 1);
  CHECK(to_scalar(clip_grad_norm<D>(both, 5, full<float, D>({}, 4))) == doctest::Approx(25));
  CHECK(to_vector(near.grad()).back() == doctest::Approx(0.05));
  CHECK(to_scalar(far.grad()) == doctest::Approx(0.05 * std::sqrt(1000)));
  CHECK(to_vector(earlier).back() == 1);  // a tensor that the caller holds is never overwritten
  check_mentions(message_of([&] { clip_grad_norm<D>(both, 0); }), {"max_norm 0"});
}

DEVICE_TEST("an overflow on one device skips the step on all, and lowers the scale") {
  const auto near = trainable(ones<f16, D>({1}));
  const auto far = trainable(ones<float, Other>({1}));
  adamw optimizer(parameters(boost::hana::make_tuple(near, far)),
                  {.learning_rate = 0.25, .weight_decay = 0});
  loss_scaler<D> scaler{.growth_interval = 2};
  const auto step = [&](float far_gradient) {
    give_gradient(near, reshape(scaler.scale, {1}));
    give_gradient(far, far_gradient * reshape(transfer<Other>(scaler.scale), {1}));
    const auto finite = isfinite(clip_grad_norm<D>(optimizer.parameters(), INFINITY, scaler.scale));
    optimizer.step(finite);
    optimizer.zero_grad();
    scaler.update(finite);
    return std::vector<double>{to_scalar(near), to_scalar(far), to_scalar(scaler.scale)};
  };
  CHECK(step(INFINITY) == std::vector<double>{1, 1, 32768});
  CHECK(step(NAN) == std::vector<double>{1, 1, 16384});
  // A full first step shows that the skipped ones did not count in the bias correction.
  CHECK(largest_error(step(1), {0.75, 0.75, 16384}) < 1e-6);
  CHECK(largest_error(step(1), {0.5, 0.5, 32768}) < 1e-6);
}

DEVICE_TEST("a saved state continues on another device as if unbroken") {
  const scratch_folder folder;
  const auto file = folder.path() / "state.safetensors";
  const auto step = [](adamw& optimizer, const auto& weights, std::uint64_t seed) {
    give_gradient(
        weights, random_normal<float, typename std::remove_cvref_t<decltype(weights)>::device_type>(
                     {40}, seed));
    optimizer.step();
    optimizer.zero_grad();
    return values_of(weights);
  };
  const auto weights = trainable(random_normal<bf16, D>({40}, 1));
  adamw optimizer(parameters(weights, "w"), {.learning_rate = 3e-3});
  step(optimizer, weights, 2);
  training_state::save(file, optimizer, loss_scaler<D>{.scale = full<float, D>({}, 8)},
                       {{"step", "1"}});

  const training_state state(file);
  const auto moved = trainable(zeros<bf16, Other>({40}));
  adamw resumed(parameters(moved, "w"), {.learning_rate = 3e-3});
  loss_scaler<Other> scaler;
  state.restore(resumed, scaler);
  CHECK(state.note("step") == "1");
  CHECK(to_scalar(scaler.scale) == 8);
  for (std::uint64_t seed = 3; seed < 8; ++seed)
    CHECK(step(resumed, moved, seed) == step(optimizer, weights, seed));

  adamw stranger(parameters(moved, "v"));
  check_mentions(message_of<file_error>([&] { state.restore(stranger, scaler); }),
                 {"state.safetensors", "first_moment.v"});
  safetensors_writer later;
  later.set_metadata("berth_format", "2");
  later.save(file);
  check_mentions(message_of<file_error>([&] { training_state{file}; }), {"format 2", "format 1"});
}

DEVICE_TEST("parameters that share a name are each saved and restored") {
  const scratch_folder folder;
  const auto file = folder.path() / "state.safetensors";
  const auto three = [](float first, float second, float third) {
    return adamw({{"w", trainable(full<float, D>({1}, first))},
                  {"w", trainable(full<bf16, D>({1}, second))},
                  {"w", trainable(full<float, Other>({1}, third))}});
  };
  const auto restored = [&] {
    adamw optimizer = three(0, 0, 0);
    loss_scaler<D> scaler;
    training_state(file).restore(optimizer, scaler);
    std::vector<float> values;
    for (const parameter& each : optimizer.parameters()) values.push_back(each.values()[0]);
    return values;
  };
  training_state::save(file, three(1, 2, 3), loss_scaler<D>{}, {});
  CHECK(restored() == std::vector<float>{1, 2, 3});
  training_state::save(file, adamw(parameters(trainable(full<float, D>({1}, 4)), "w")),
                       loss_scaler<D>{}, {});
  CHECK(restored() == std::vector<float>{4, 4, 4});
}

TEST_CASE("the rate warms up and decays as in transformers") {
  const auto rates = [](decay kind) {
    std::vector<double> out;
    for (const int done : {0, 1, 2, 3, 4, 6, 9}) out.push_back(rate_schedule{2, 2, 6, kind}(done));
    return out;
  };
  CHECK(rates(decay::constant) == std::vector<double>{0, 1, 2, 2, 2, 2, 2});
  CHECK(rates(decay::linear) == std::vector<double>{0, 1, 2, 1.5, 1, 0, 0});
  CHECK(largest_error(rates(decay::cosine), {0, 1, 2, 1 + std::sqrt(0.5), 1, 0, 0}) < 1e-12);
}
