// The samples against the distribution that transformers' rules give.
#include <berth/berth.hpp>

#include <numeric>
#include <set>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

/// Temperature, then top-k, then top-p, by sorting.
std::vector<double> distribution(const std::vector<float>& logits,
                                 const sampling_options& options) {
  std::vector<std::size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater<>(), [&](std::size_t i) { return logits[i]; });
  if (options.top_k > 0) order.resize(static_cast<std::size_t>(options.top_k));
  const auto weight = [&](std::size_t i) {
    return std::exp(double{logits[i]} / options.temperature);
  };
  double all = 0;
  for (const std::size_t i : order) all += weight(i);
  std::vector<double> shares(logits.size());
  double kept = 0;
  for (const std::size_t i : order) {
    if (kept < options.top_p * all) kept += shares[i] = weight(i);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

template <class D>
sampled_tokens<D> draws(const std::vector<float>& logits, std::size_t count,
                        const sampling_options& options) {
  std::vector<std::int64_t> keys(count);
  std::iota(keys.begin(), keys.end(), 0);
  return sample_tokens(zeros<float, D>({count, 1}) + from_vector<float, D>(logits),
                       from_vector<std::int64_t, D>(keys), options);
}

}  // namespace

DEVICE_TEST("sampled frequencies fit their distribution") {
  std::vector<float> logits(37);
  for (std::size_t i = 0; i < logits.size(); ++i)
    logits[i] = 1.5F * std::sin(static_cast<float>(i * i));
  logits[5] = -INFINITY;
  const std::size_t count = Cpu<D> ? 40'000 : 300;  // a simulated GPU is slow
  for (const sampling_options options :
       {sampling_options{1}, {0.5F}, {2, 9}, {1, 0, 0.7F}, {0.7F, 20, 0.9F}}) {
    INFO(options.temperature, " ", options.top_k, " ", options.top_p);
    std::vector<double> seen(logits.size());
    for (const std::int32_t token : to_vector(draws<D>(logits, count, options).tokens))
      seen.at(static_cast<std::size_t>(token)) += 1;
    const std::vector<double> shares = distribution(logits, options);
    double chi_squared = 0, freedom = -1;
    for (std::size_t i = 0; i < shares.size(); ++i) {
      const double expected = shares[i] * static_cast<double>(count);
      if (expected == 0) {
        CHECK(seen[i] == 0);
        continue;
      }
      chi_squared += (seen[i] - expected) * (seen[i] - expected) / expected;
      freedom += 1;
    }
    CHECK(chi_squared < freedom + 4 * std::sqrt(2 * freedom));
  }
}

DEVICE_TEST("a seed gives the tokens that it gave in the first release") {
  std::vector<float> logits(5003);
  for (std::size_t i = 0; i < logits.size(); ++i)
    logits[i] = static_cast<float>((i * i * 31 + i * 7) % 4001) / 256 - 10;
  const auto tokens = [&](const sampling_options& options) {
    return to_vector(draws<D>(logits, 8, options).tokens);
  };
  CHECK(tokens({1}) == std::vector{1038, 3875, 2993, 2468, 3943, 2946, 3832, 1399});
  CHECK(tokens({0.7F, 40}) == std::vector{196, 3817, 3889, 2780, 1321, 1026, 3832, 2392});
  CHECK(tokens({1, 0, 0.9F}) == std::vector{1038, 3068, 192, 2468, 3943, 2946, 3832, 1399});
  CHECK(tokens({4, 3000, 0.5F}) == std::vector{1038, 3449, 192, 2468, 3943, 2946, 3832, 2692});
}

DEVICE_TEST("a cut falls between neighbouring floats, and keeps the tokens that tie at it") {
  for (const float tied : {-2.5F, 0.0F, 3.0F}) {
    // -0 ties with 0.
    const std::vector logits{std::nextafter(tied, -9.0F), tied, tied + 0.25F, -(0 - tied)};
    for (const sampling_options options : {sampling_options{1, 2}, {1, 0, 0.4F}}) {
      const auto tokens = to_vector(draws<D>(logits, 30, options).tokens);
      CHECK(std::set(tokens.begin(), tokens.end()) == std::set{1, 2, 3});
    }
  }
}

TEST_CASE("the long tail of a large vocabulary gets its share") {
  std::vector<float> logits(20'001, std::log(0.25F / 20'000));
  logits[777] = std::log(0.75F);
  const auto tokens = to_vector(draws<cpu<0>>(logits, 1200, {1}).tokens);
  CHECK(std::abs(std::ranges::count(tokens, 777) - 900) < 60);  // four standard deviations
}

DEVICE_TEST("greedy takes the first of the likeliest, and log-probabilities ignore the options") {
  std::vector<float> logits(3000, 0);
  logits[1500] = logits[2999] = 9;
  const double want = 9 - std::log(2998 + 2 * std::exp(9.0));
  CHECK(to_vector(draws<D>(logits, 2, {}).tokens) == std::vector{1500, 1500});
  for (const sampling_options options : {sampling_options{}, {0.1F}, {5, 1}, {1, 0, 1e-6F}})
    CHECK(largest_error(doubles(to_vector(draws<D>(logits, 2, options).log_probs)), {want, want}) <
          1e-5);
}

DEVICE_TEST("a row that has no distribution gives NaN, and a token of the vocabulary") {
  for (const std::vector<float>& row :
       {std::vector<float>{1, NAN, 2}, {1, INFINITY, 2}, {-INFINITY, -INFINITY, -INFINITY}}) {
    for (const sampling_options options : {sampling_options{}, {1, 2, 0.5F}}) {
      const auto drawn = draws<D>(row, 1, options);
      CHECK(std::isnan(to_vector(drawn.log_probs)[0]));
      CHECK(static_cast<unsigned>(to_vector(drawn.tokens)[0]) < 3);
    }
  }
}
