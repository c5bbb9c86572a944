#include <berth/io/detail/json.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/binding.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <fstream>
#include <future>
#include <support/test.hpp>

using namespace berth;
using testing::check_mentions;
using testing::doubles;
using testing::message_of;
using testing::relative_error;

namespace {

constexpr std::int64_t width = 16;

template <class D>
using floats = tensor<float, D>;

template <class D>
struct sample {
  BOOST_HANA_DEFINE_STRUCT(sample, (floats<D>, x), (floats<D>, gate), (floats<D>, target));
};

template <class D>
std::vector<sample<D>> samples(const std::vector<std::int64_t>& rows) {
  std::vector<sample<D>> out;
  for (const std::int64_t count : rows) {
    const std::uint64_t seed = 100 + 3 * out.size();
    out.push_back({random_normal<float, D>({count, width}, seed),
                   random_uniform<float, D>({count, 1}, seed + 1, 0.5F, 1.5F),
                   random_normal<float, D>({count, width}, seed + 2)});
  }
  return out;
}

template <class D>
floats<D> new_weight(parameter_list& all) {
  const auto weight = trainable(random_normal<float, D>({width, width}, all.size(), 0, 0.25F));
  all.emplace_back("weight", weight);
  return weight;
}

template <class D>
struct input {
  floats<D> operator()(const sample<D>& batch) const { return batch.x; }
};

template <class D, class Next>
struct layer {
  floats<D> weight;
  floats<Next> operator()(const floats<D>& x, const sample<D>& batch) const {
    return transfer<Next>(tanh(matmul(x, weight)) * batch.gate);
  }
};

template <class D>
struct squared_error {
  floats<D> operator()(const floats<D>& y, const sample<D>& batch) const {
    return sum((y - batch.target) * (y - batch.target));
  }
};

using home = cpu<0>;
using chain = pipeline<sample<home>, floats<home>>;

/// A layer on each of `stages` devices. The loss is beside the last, or back on the first.
template <int N = 0>
chain layers(const pipeline<sample<home>, floats<cpu<N>>>& start, int stages, bool returns,
             parameter_list& all) {
  using D = cpu<N>;
  const auto weight = new_weight<D>(all);
  if constexpr (N < 7) {
    if (N + 1 < stages)
      return layers<N + 1>(start.then(layer<D, cpu<N + 1>>{weight}), stages, returns, all);
  }
  const auto hidden = start.then(layer<D, D>{weight});
  const auto go_home = [](const floats<D>& x) { return transfer<home>(x); };
  return returns ? hidden.then(go_home).then(squared_error<home>{})
                 : hidden.then(squared_error<D>{}).then(go_home);
}

chain model_of(int stages, parameter_list& all, bool returns = false) {
  return layers(pipeline<sample<home>>{}.then(input<home>{}), stages, returns, all);
}

/// The same without a pipeline: each micro-batch's loss, with the gradients added to `all`.
std::vector<double> plain_losses(int stages, const std::vector<sample<home>>& batches,
                                 parameter_list& all) {
  for (int s = 0; s < stages; ++s) new_weight<home>(all);
  std::vector<double> losses;
  for (const auto& batch : batches) {
    auto x = batch.x;
    for (const parameter& each : all) x = layer<home, home>{each.as<float, home>()}(x, batch);
    const auto loss = squared_error<home>{}(x, batch);
    backward(loss);
    losses.push_back(to_scalar(loss));
  }
  return losses;
}

template <class... Stages>
concept Chains =
    requires(boost::hana::tuple<Stages...> stages) { make_pipeline<sample<home>>(stages); };
static_assert(Chains<input<home>, layer<home, cpu<1>>, squared_error<cpu<1>>>);
static_assert(!Chains<input<home>, layer<home, cpu<1>>, squared_error<home>>);
static_assert(!Chains<input<home>, layer<cpu<1>, cpu<1>>>);
static_assert(!Chains<input<cpu<1>>>);

}  // namespace

TEST_CASE("a pipeline's loss and gradients are those of a single device") {
  const auto batches = samples<home>({5, 1, 9, 2, 7, 3, 1, 8, 4, 6, 2});
  for (const int stages : {1, 2, 3, 4, 8}) {
    for (const std::ptrdiff_t count : {1, 3, 11}) {
      const std::vector some(batches.begin(), batches.begin() + count);
      parameter_list plain;
      const auto losses = plain_losses(stages, some, plain);
      for (const bool returns : {false, true}) {
        INFO(stages, " stages, ", count, " micro-batches, returning: ", returns);
        parameter_list split;
        const chain model = model_of(stages, split, returns);
        std::vector<double> forward;
        for (const auto& loss : model.forward(some)) {
          CHECK_FALSE(loss.requires_grad());
          forward.push_back(to_scalar(loss));
        }
        CHECK(relative_error(forward, losses) < 1e-6);
        CHECK(relative_error({to_scalar(model.train(some))},
                             {std::accumulate(losses.begin(), losses.end(), 0.0)}) < 1e-6);
        for (std::size_t i = 0; i < plain.size(); ++i)
          CHECK(relative_error(doubles(split[i].gradient()), doubles(plain[i].gradient())) < 1e-6);
      }
    }
  }
}

DEVICE_TEST("a weight that the first and the last stage share gets both gradients") {
  parameter_list split;
  const auto shared = new_weight<D>(split);
  const auto model = make_pipeline<sample<D>>(boost::hana::make_tuple(
      input<D>{}, layer<D, Other>{shared}, layer<Other, D>{new_weight<Other>(split)},
      layer<D, D>{shared}, squared_error<D>{}));
  const auto batches = samples<D>({3, 1, 4, 2, 5});
  model.train(batches);

  parameter_list plain;
  const layer<D, D> outer{new_weight<D>(plain)};
  const layer<D, D> inner{new_weight<D>(plain)};
  for (const auto& b : batches) backward(squared_error<D>{}(outer(inner(outer(b.x, b), b), b), b));
  for (std::size_t i = 0; i < 2; ++i)
    CHECK(relative_error(doubles(split[i].gradient()), doubles(plain[i].gradient())) < 1e-6);
}

TEST_CASE("a stage's activations do not grow with the micro-batches") {
  parameter_list all;
  const chain model = model_of(4, all);
  constexpr std::size_t state = 512 * width * sizeof(float);
  const auto peak = [&](std::size_t count, bool train) {
    const auto batches = samples<home>(std::vector<std::int64_t>(count, 512));
    const std::size_t before = memory_usage<home>().in_use;
    reset_peak_memory<home>();
    if (train)
      model.train(batches);
    else
      model.forward(batches);
    return (memory_usage<home>().peak - before) / state;
  };
  CHECK(peak(1, true) + 3 <= peak(4, true));
  CHECK(peak(8, true) == peak(64, true));
  CHECK(peak(1, false) == peak(64, false));
}

TEST_CASE("a stage's input arrives while its device is busy") {
  std::vector<floats<cpu<1>>> sent;
  detail::event copied;
  const auto model = pipeline<floats<home>>{}
                         .then([&](const floats<home>& x) {
                           sent.push_back(transfer<cpu<1>>(x + 1.0F));
                           copied = detail::device_for<cpu<1>>().record(detail::stream_kind::copy);
                           return sent.back();
                         })
                         .then([](const floats<cpu<1>>& x) { return sum(x); });
  const std::vector batches{full<float, home>({999}, 40), full<float, home>({999}, 41)};
  std::promise<void> release;
  std::future_status status{};
  enqueue<cpu<1>>([&] { status = release.get_future().wait_for(std::chrono::seconds(20)); });
  const auto sums = model.forward(batches);
  copied->wait();
  CHECK(static_cast<const float*>(detail::access::of(sent.at(1)).value.memory->address())[998] ==
        42);
  release.set_value();
  CHECK(to_scalar(sums[1]) == 42 * 999);
  CHECK(status == std::future_status::ready);
}

TEST_CASE("the host switches to another device between neighbouring stages") {
  std::string calls;
  const auto note = [&](char name) {
    return [&calls, name]<class D>(const floats<D>& x) {
      calls += name;
      return x + 1.0F;
    };
  };
  const auto cross = [&](const floats<home>& x) { return transfer<cpu<1>>(note('c')(x)); };
  const auto first = pipeline<floats<home>>{}.then(note('a')).then(note('b')).then(cross);
  first.then(note('X')).then(note('Y')).then(note('Z')).forward({3, zeros<float, home>({1})});
  CHECK(calls == "abcaXbYcZaXbYcZXYZ");
}

TEST_CASE("a trace is JSON with a row for each device") {
  parameter_list all;
  const chain model = model_of(3, all, true);
  trace passes;
  for (int run = 0; run < 2; ++run) model.train(samples<home>({4, 2, 3, 1, 5}), {.trace = &passes});
  const testing::scratch_folder folder;
  passes.save(folder.path() / "trace.json");

  const auto file = nlohmann::json::parse(std::ifstream(folder.path() / "trace.json"));
  std::vector<std::string> names;
  std::vector<int> counts(3);
  std::vector<double> ends(3);
  for (const auto& event : file.at("traceEvents")) {
    if (event.at("name") == "thread_name") names.push_back(event.at("args").at("name"));
    if (event.at("ph") != "X") continue;
    const std::size_t row = event.at("tid");
    ++counts.at(row);
    CHECK(event.at("ts").get<double>() >= ends[row] - 1e-3);
    ends[row] = event.at("ts").get<double>() + event.at("dur").get<double>();
  }
  CHECK(names == std::vector{device_name<home>(), device_name<cpu<1>>(), device_name<cpu<2>>()});
  CHECK(counts == std::vector{40, 20, 20});
  const auto shares = passes.busy_shares();
  REQUIRE(shares.size() == 3);
  for (const device_share& share : shares) CHECK((share.busy > 0 && share.busy <= 1));
}

TEST_CASE("the last micro-batch's backward passes are handed to the caller") {
  parameter_list all;
  int handed = 0;
  model_of(3, all, true)
      .train(samples<home>({2, 3, 4, 5}), {.around_final_backward = [&](const auto& pass) {
               pass();
               ++handed;
             }});
  CHECK(handed == 4);
}

TEST_CASE("an exception in a stage frees the step and leaves the pipeline usable") {
  parameter_list all;
  int calls_left = 0;
  const chain model = model_of(3, all).then([&](const floats<home>& loss) {
    if (--calls_left == 0) throw std::runtime_error("the stage gave up");
    return loss;
  });
  const auto batches = samples<home>({2, 3, 4, 5, 6});
  const auto in_use = [] {
    return std::vector{memory_usage<home>().in_use, memory_usage<cpu<1>>().in_use,
                       memory_usage<cpu<2>>().in_use};
  };
  const float loss = to_scalar(model.train(batches));
  const auto before = in_use();
  trace passes;
  for (int call = 1; call <= 5; ++call) {
    calls_left = call;
    CHECK(message_of([&] { model.train(batches, {.trace = &passes}); }) == "the stage gave up");
    CHECK(in_use() == before);
    calls_left = call;
    CHECK(message_of([&] { model.forward(batches); }) == "the stage gave up");
    CHECK((all[0].as<float, home>() * 2.0F).requires_grad());
    CHECK(to_scalar(model.train(batches)) == loss);
  }
  CHECK(passes.busy_shares().size() == 3);
}

TEST_CASE("a pipeline refuses what it cannot train") {
  const auto start = pipeline<sample<home>>{}.then(input<home>{});
  const auto batches = samples<home>({2});
  check_mentions(message_of<usage_error>([&] { start.train(batches); }), {"pipeline", "[2, 16]"});
  const auto frozen = start.then(squared_error<home>{});
  check_mentions(message_of<usage_error>([&] { frozen.train(batches); }), {"nothing trainable"});
  CHECK(to_scalar(frozen.train({})) == 0);
  struct costly : input<home> {
    double cost = -1;
  };
  check_mentions(
      message_of<usage_error>([&] { pipeline<sample<home>>{}.then(costly{}).forward(batches); }),
      {"cost of stage 0 is -1"});
}
