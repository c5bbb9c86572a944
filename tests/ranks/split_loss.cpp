// The losses split over ranks, and the sharded optimizer's memory. Every rank runs these cases.
#include <berth/parallel/collectives.hpp>
#include <berth/parallel/split_divergence.hpp>
#include <berth/train/step.hpp>

#include <spread/split_calls.hpp>

using namespace berth;
using namespace testing;
using namespace testing::losses;

namespace {

using D = cpu<0>;

/// Every rank has the whole operands, computes with its shard, and ends with the whole gradients.
template <class T>
struct rank_calls final : loss_calls<T, D> {
  using values = tensor<T, D>;
  using indices = tensor<std::int64_t, D>;
  using access = detail::access;

  communicator<D> ranks;

  tensor<float, D> loss(const values& input, const values& weight, const indices& labels,
                        const loss_options<D>& options, bool log_probs) const override {
    const auto split = shards_of(input, weight);
    const auto own = [&](const auto& x, int axis) {
      return part(split, all_reduce_gradient(ranks, x), axis);
    };
    loss_options<D> mine = options;
    if (options.bias.data) mine.bias = own(access::make<float, D>(options.bias.data), 0);
    if (!weight.has_value()) return cross_entropy(split, own(input, -1), labels, mine);
    return log_probs ? token_log_probs(split, input, own(weight, 0), labels, mine)
                     : linear_cross_entropy(split, input, own(weight, 0), labels, mine);
  }

  void into(const values& input, const values& weight, const indices& labels,
            const loss_buffers<T, D>& buffers, const loss_options<D>& options) const override {
    const no_grad off;
    const auto split = shards_of(input, weight);
    loss_options<D> mine = options;
    if (options.bias.data) mine.bias = part(split, access::make<float, D>(options.bias.data), 0);
    std::vector<std::function<void()>> sums;
    const auto own = [&]<class U>(detail::buffer_option<U, D>& buffer, int axis) {
      if (!buffer.data) return;
      const auto whole = access::make<U, D>(buffer.data);
      transfer(zeros<U, D>(whole.shape()), whole);
      buffer = part(split, whole, axis);
      sums.emplace_back([this, whole] { transfer(ranks.all_reduce(whole), whole); });
    };
    loss_buffers<T, D> to = buffers;
    own(to.d_weight, 0);
    own(to.d_bias, 0);
    if (weight.has_value()) {
      linear_cross_entropy_into(split, input, part(split, weight, 0), labels, to, mine);
    } else {
      own(to.d_input, -1);
      cross_entropy_into(split, part(split, input, -1), labels, to, mine);
    }
    for (const auto& sum : sums) sum();
  }

 private:
  vocabulary_shards<D> shards_of(const values& input, const values& weight) const {
    const std::int64_t vocabulary = weight.has_value() ? weight.shape()[0] : input.shape()[-1];
    vocabulary_shards<D> split{ranks};
    for (int r = 0; r < ranks.size(); ++r) split.sizes.push_back((vocabulary + r) / ranks.size());
    return split;
  }

  template <class U>
  tensor<U, D> part(const vocabulary_shards<D>& split, const tensor<U, D>& x, int axis) const {
    return berth::split(x, axis, split.sizes)[static_cast<std::size_t>(ranks.rank())];
  }
};

}  // namespace

TEST_CASE("the loss fixtures hold over ranks") {
  const bool many = communicator<D>().size() > 3;
  check_fixtures(rank_calls<float>(), many);
  check_fixtures(rank_calls<bf16>(), true);
  for (const std::int64_t vocabulary : {2, 11}) check_edges<D>(rank_calls<float>(), vocabulary);
}

TEST_CASE("over ranks, buffers accumulate, and each rank can keep its own term") {
  const communicator<D> ranks;
  const auto hidden = random_normal<float, D>({3, 8}, 1);
  const auto head = random_normal<float, D>({5, 8}, 2 + static_cast<std::uint64_t>(ranks.rank()));
  const auto labels = from_vector<std::int64_t, D>({0, 4, 7});
  const auto want = zeros<float, D>({3, 8}), sum = ones<float, D>({3, 8}),
             term = zeros<float, D>({3, 8});
  linear_cross_entropy_into(hidden, reshape(ranks.all_gather(head), {-1, 8}), labels,
                            {.d_input = want});
  linear_cross_entropy_into(vocabulary_shards<D>{ranks}, hidden, head, labels,
                            {.d_input = sum, .accumulate = true});
  linear_cross_entropy_into(vocabulary_shards<D>{.ranks = ranks, .sum_d_hidden = false}, hidden,
                            head, labels, {.d_input = term});
  CHECK(relative_error(numbers_of(sum - 1), numbers_of(want)) < 1e-5);
  CHECK(relative_error(numbers_of(ranks.all_reduce(term)), numbers_of(want)) < 1e-5);
}

TEST_CASE("a divergence over ranks equals that of the whole heads") {
  const communicator<D> ranks;
  const auto seed = static_cast<std::uint64_t>(ranks.rank());
  const auto hidden = trainable(random_normal<float, D>({3, 8}, 1));
  const auto head = trainable(random_normal<float, D>({5, 8}, 20 + seed));
  const auto teacher = random_normal<float, D>({3, 4}, 2),
             theirs = random_normal<float, D>({5, 4}, 40 + seed);
  const auto labels = from_vector<std::int64_t, D>({0, -100, 7});
  const divergence_options<D> options{.beta = 0.3F, .temperature = 2, .cross_entropy_share = 0.25F};
  const auto want = zeros<float, D>({}), d_hidden = zeros<float, D>({3, 8}),
             written = zeros<float, D>({3, 8});
  const auto d_head = zeros<float, D>({5 * ranks.size(), 8});
  linear_divergence_into(hidden, reshape(ranks.all_gather(head), {-1, 8}), teacher,
                         reshape(ranks.all_gather(theirs), {-1, 4}), labels,
                         {.loss = want, .d_input = d_hidden, .d_weight = d_head}, options);
  const vocabulary_shards<D> shards{ranks};
  const auto loss = linear_divergence(shards, hidden, head, teacher, theirs, labels, options);
  backward(loss);
  linear_divergence_into(shards, hidden, head, teacher, theirs, labels, {.d_input = written},
                         options);
  CHECK(relative_error(numbers_of(loss), numbers_of(want)) < 1e-5);
  CHECK(relative_error(numbers_of(hidden.grad()), numbers_of(d_hidden)) < 1e-5);
  CHECK(relative_error(numbers_of(written), numbers_of(d_hidden)) < 1e-5);
  CHECK(relative_error(numbers_of(ranks.all_gather(head.grad())), numbers_of(d_head)) < 1e-5);
}

TEST_CASE("shards of unequal sizes that are not listed are an error on every rank") {
  const communicator<D> ranks;
  const auto head = random_normal<float, D>({ranks.rank() == 0 ? 6 : 5, 8}, 2);
  check_usage_error(
      [&] {
        to_scalar(linear_cross_entropy(vocabulary_shards<D>{ranks}, ones<float, D>({3, 8}), head,
                                       from_vector<std::int64_t, D>({0, 4, 7})));
      },
      {"vocabulary_shards::sizes"});
}

TEST_CASE("a sharded optimizer takes at most 1.1 / N of the memory, also while it is saved") {
  const communicator<D> ranks;
  parameter_list all;
  for (int i = 0; i < 60; ++i)
    all.emplace_back(std::to_string(i), trainable(ones<f16, D>({i % 3 == 0 ? 1 : 16, 67 + i})));
  const scratch_folder folder;
  const auto bytes_with = [&](bool shard) {
    const std::size_t before = memory_usage<D>().in_use;
    const detail::stepper step(detail::device_for<D>(), all, {},
                               optimizer_of<adamw>(adamw_options{}), shard);
    const std::size_t held = memory_usage<D>().in_use - before;
    reset_peak_memory<D>();
    step.saving([&] {
      if (ranks.rank() == 0) step.save(folder.path() / std::to_string(shard), {});
    });
    return std::pair{static_cast<double>(held),
                     static_cast<double>(memory_usage<D>().peak - before - held)};
  };
  const double whole = bytes_with(false).first;
  const auto [share, saving] = bytes_with(true);
  CHECK(share <= 1.1 * whole / ranks.size());
  CHECK(saving <= 2 * 4 * 16 * 127 + 64);  // the largest tensor, and a share of it
  CHECK(contents_of(folder.path() / "1") == contents_of(folder.path() / "0"));
}
