// The 1F1B schedule and the planner, on synthetic costs.
#include <berth/parallel/detail/schedule.hpp>
#include <berth/parallel/plan.hpp>

#include <algorithm>
#include <map>
#include <random>
#include <support/test.hpp>

using namespace berth;
using testing::check_mentions;
using testing::message_of;

namespace {

using counts = std::vector<std::int64_t>;

/// Stages of cost 1 on devices of their own. A tied head takes its cost from the first.
std::vector<detail::stage_estimate> stages_on(std::size_t devices, double tied_head = 0) {
  static const std::array<char, 8> places{};
  std::vector<detail::stage_estimate> stages;
  stages.reserve(devices + 1);
  for (std::size_t d = 0; d < devices; ++d)
    stages.push_back({&places[d], {d == 0 ? std::max(0.0, 1 - tied_head) : 1}});
  if (tied_head > 0) stages.push_back({places.data(), {tied_head}});
  return stages;
}

model_cost even_model(std::size_t blocks) {
  return {.embedding = {.weights = 200},
          .blocks = std::vector<part_cost>(blocks, {.weights = 100, .time = 1}),
          .head = {.weights = 200, .time = 4}};
}

std::vector<plan_device> limited(const std::vector<std::size_t>& limits) {
  std::vector<plan_device> devices;
  devices.reserve(limits.size());
  for (const std::size_t limit : limits)
    devices.push_back({"d" + std::to_string(devices.size()), limit});
  return devices;
}

}  // namespace

TEST_CASE("each stage runs 1F1B") {
  std::vector<std::string> orders(3);
  for (const auto& pass : detail::schedule_1f1b(stages_on(3), 5, true))
    orders[pass.stage] += detail::text(pass.backward ? "B" : "F", pass.micro_batch);
  CHECK(orders == std::vector<std::string>{"F0F1F2B0F3B1F4B2B3B4", "F0F1B0F2B1F3B2F4B3B4",
                                           "F0B0F1B1F2B2F3B3F4B4"});
}

TEST_CASE("a schedule has every pass once, after those it needs, and bounds what is in flight") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  for (int trial = 0; trial < 200; ++trial) {
    auto stages = stages_on(1 + random() % 8, trial % 2);
    for (auto& stage : stages) stage.costs = {static_cast<double>(random() % 4)};
    const std::size_t count = stages.size();
    const std::size_t parts = random() % 20;
    const bool train = trial % 4 < 3;
    std::vector<std::size_t> forwards(count);
    std::vector<std::size_t> backwards(count);
    std::map<const void*, double> free_at;
    bool fine = true;
    for (const auto& [s, part, backward, start, end] :
         detail::schedule_1f1b(stages, parts, train)) {
      const std::size_t arrived = backward ? (s + 1 == count ? forwards[s] : backwards[s + 1])
                                           : (s == 0 ? parts : forwards[s - 1]);
      fine = part == (backward ? backwards : forwards)[s]++ && fine && part < arrived &&
             start >= std::exchange(free_at[stages[s].place], end) &&
             (train ? forwards[s] - backwards[s] <= count - s
                    : forwards[s] - forwards.back() <= count - s + 1);
    }
    CHECK(fine);
    CHECK(forwards == std::vector(count, parts));
    CHECK(backwards == std::vector(count, train ? parts : 0));
  }
}

TEST_CASE("a tied head does not stall the schedule") {
  for (const std::size_t devices : {2U, 3U, 4U, 5U, 8U}) {
    for (const std::size_t parts : {8U, 32U}) {
      for (const double head : {0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0, 1.5, 3.0}) {
        INFO(devices, " devices, ", parts, " micro-batches, a head of ", head);
        // What the same work takes with the head in its place at the end.
        const double untied = 3 * (static_cast<double>(parts) * std::max(1.0, head) +
                                   static_cast<double>(devices - 1));
        CHECK(detail::schedule_1f1b(stages_on(devices, head), parts, true).back().end <=
              untied + 1e-9);
      }
    }
  }
}

TEST_CASE("a light tied head goes before the first stage's long passes") {
  auto stages = stages_on(2, 0.1);
  stages[0].costs = {1.6, 1.1};  // with a frozen vision tower
  const double busiest = 8 * 3.0, fill_and_drain = 2 * 1.6 + 1.1;
  CHECK(detail::schedule_1f1b(stages, 8, true).back().end <= busiest + fill_and_drain);
}

TEST_CASE("steps are submitted after those they need, and one pass at a time on a device") {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  for (int trial = 0; trial < 100; ++trial) {
    auto stages = stages_on(1 + random() % 4, trial % 2);
    std::vector<std::vector<detail::step_estimate>> steps;
    using place = std::tuple<std::size_t, bool, std::size_t, std::size_t>;
    std::vector<place> forward, backward;  // a micro-batch's way through the stages
    for (std::size_t s = 0; s < stages.size(); ++s) {
      stages[s].costs = {};
      for (auto& step : steps.emplace_back(1 + random() % 3)) {
        step = {{0.1 * static_cast<double>(random() % 4)}, 1 + random() % 3};
        stages[s].costs += step.costs;
        const auto index = static_cast<std::size_t>(&step - steps[s].data());
        forward.emplace_back(s, false, index, 0);
        for (std::size_t left = 0; left < step.backward_pieces; ++left)
          backward.emplace_back(s, true, index, left);
      }
    }
    forward.insert(forward.end(), backward.rbegin(), backward.rend());
    std::vector<std::vector<place>> ways(6);
    std::map<const void*, bool> in_pass;
    bool fine = true;
    for (const auto& each : detail::submissions(detail::schedule_1f1b(stages, 6, true), steps)) {
      ways[each.micro_batch].emplace_back(each.stage, each.backward, each.step, each.pieces_left);
      fine = each.first != std::exchange(in_pass[stages[each.stage].place], !each.last) && fine;
    }
    CHECK(fine);
    CHECK(ways == std::vector(6, forward));
  }
}

TEST_CASE("the policies split as they say") {
  model_cost model = even_model(8);
  const auto roomy = limited({1000, 1000, 1000});
  CHECK(plan_split(model, roomy).blocks() == counts{4, 4, 0});
  CHECK(plan_split(model, roomy, split_policy::balanced).blocks() == counts{2, 4, 2});
  CHECK(plan_split(model, roomy, split_policy::sequential).blocks() == counts{8, 0, 0});
  CHECK(plan_split(model, roomy, counts{1, 0, 7}).blocks() == counts{1, 0, 7});
  const auto tight = limited({450, 500, 1000});
  CHECK(plan_split(model, tight).blocks() == counts{2, 5, 1});
  CHECK(plan_split(model, tight, split_policy::sequential).blocks() == counts{2, 5, 1});
  model.tied = true;
  CHECK(plan_split(model, roomy).blocks() == counts{0, 4, 4});
}

TEST_CASE("a device holds the activations of the micro-batches in flight") {
  model_cost model{.blocks = std::vector<part_cost>(3, {.activations = 1000, .scratch = 7}),
                   .head = {.activations = 100, .scratch = 9},
                   .micro_batches = 8};
  const auto bytes = [&] {
    std::vector<std::size_t> out;
    for (const auto& each : plan_split(model, limited({0, 0, 0}), counts{1, 1, 1}).devices)
      out.push_back(each.cost.bytes());
    return out;
  };
  CHECK(bytes() == std::vector<std::size_t>{3007, 2007, 1109});
  model.tied = true;
  CHECK(bytes() == std::vector<std::size_t>{4109, 3007, 2007});
  model.micro_batches = 2;
  CHECK(bytes() == std::vector<std::size_t>{2109, 2007, 2007});
}

TEST_CASE("no split is better than the planner's") {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  const auto part = [&] {
    return part_cost{
        random() % 100, 0, 0, random() % 30, random() % 50, static_cast<double>(random() % 9)};
  };
  const auto worst = [](const split_plan& plan) {
    std::array<double, 2> most{};
    for (const auto& each : plan.devices)
      most = {std::max(most[0], each.cost.time),
              std::max(most[1], static_cast<double>(each.cost.bytes()))};
    return most;
  };
  int refused = 0;
  for (int trial = 0; trial < 100; ++trial) {
    model_cost model{part(), std::vector<part_cost>(7), part(), trial % 2 == 1, {}, 5, 1, 6};
    std::ranges::generate(model.blocks, part);
    const auto devices = limited({200 + random() % 400, random() % 600, 100 + random() % 400});
    std::array best{HUGE_VAL, HUGE_VAL};
    std::size_t least = SIZE_MAX;
    for (std::int64_t a = 0; a <= 7; ++a) {
      for (std::int64_t b = 0; a + b <= 7; ++b) {
        const split_plan plan = plan_split(model, devices, counts{a, b, 7 - a - b});
        least = std::min(least, plan.tightest().shortfall());
        if (plan.fits())
          best = {std::min(best[0], worst(plan)[0]), std::min(best[1], worst(plan)[1])};
      }
    }
    for (const auto policy :
         {split_policy::fastest, split_policy::balanced, split_policy::sequential})
      CHECK(plan_split(model, devices, policy).tightest().shortfall() == least);
    refused += least > 0 ? 1 : 0;
    if (least > 0) continue;
    CHECK(worst(plan_split(model, devices))[0] == best[0]);
    CHECK(worst(plan_split(model, devices, split_policy::balanced))[1] == best[1]);
  }
  CHECK((refused > 10 && refused < 90));
}

TEST_CASE("a plan prints as a table, and a bad one is refused") {
  const model_cost model = even_model(8);
  CHECK(to_string(plan_split(model, {{"first", 2048}, {"second"}}, counts{7, 1})) ==
        "device  holds                  weights  gradients  optimizer  activations  scratch  total "
        "   limit  time\n"
        "first   embedding, blocks 0-6    900 B        0 B        0 B          0 B      0 B  900 B "
        " 2.0 KiB   58%\n"
        "second  block 7, head            300 B        0 B        0 B          0 B      0 B  300 B "
        "    none   42%\n");
  const auto small = limited({550, 500});
  check_mentions(message_of<out_of_memory>([&] { plan_split(model, small).blocks(); }),
                 {"d1 needs 600 B", "100 B more", "500 B"});
  const auto refusal = [&](const counts& given) {
    return message_of<usage_error>([&] { plan_split(model, small, given); });
  };
  check_mentions(refusal({8}), {"1 parts for 2 devices"});
  check_mentions(refusal({3, 4}), {"7 blocks", "has 8"});
  check_mentions(refusal({-1, 9}), {"cannot have -1"});
  check_mentions(message_of<usage_error>([] { split_plan{}.fits(); }), {"no device"});
}

DEVICE_TEST("a plan stays within a device's memory limit") {
  const memory_stats before = memory_usage<D>();
  set_memory_limit<D>(before.in_use + 4096);
  const std::size_t planned = plan_devices<D>()[0].limit;
  set_memory_limit<D>(before.limit);
  CHECK(planned <= 4096);
  CHECK(planned > 2048);
}

DEVICE_TEST("limits are shares of what is there, unless they are given") {
  const auto own = plan_devices<D, Other>();
  CHECK(own[1].name == device_name<Other>());
  CHECK(own[0].limit > 0);
  const bool shared = Cpu<D> || gpu_count() == 1;
  CHECK(own[0].limit + (shared ? own[1].limit : 0) <= detail::device_for<D>().capacity());
  CHECK(plan_devices<D, Other>({1000})[1].limit == 1000);
  const auto given = plan_devices<D, Other>({SIZE_MAX, 2000});
  CHECK(given[0].limit <= detail::device_for<D>().capacity());
  CHECK(given[1].limit == 2000);
  check_mentions(message_of<usage_error>([] { plan_devices<D, Other>({1, 2, 3}); }),
                 {"3 limits for 2 devices"});
}
