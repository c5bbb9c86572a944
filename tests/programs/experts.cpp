// finetune on a mixture of experts.
#include "finetune.hpp"

using namespace testing;

DEVICE_TEST("each run of Qwen3-MoE holds on one device and on two") {
  for (const char* name : {"qwen3-moe", "qwen3-moe-fp8", "qwen3-moe-full"}) {
    for (const words& layout : {devices<D>(1), devices<D>(2) + words{"--recompute"}}) {
      INFO(std::string(name), " on ", layout[1]);
      const fixture_run run(name);
      const std::vector<json> log = run.train(eight_steps + layout);
      check_steps(log, run.expected["steps"]);
      const json& router = run.expected["router"];
      CHECK(log[0]["pooled_router_loss"].get<double>() ==
            doctest::Approx(router["aux_loss"].get<double>()));
      for (std::size_t i = 0; i < log.size(); ++i)
        CHECK(log[i]["idle_experts"] == router["idle_experts"][i]);
    }
  }
}

TEST_CASE("the other families' routers report their load, and learn from their loss") {
  for (const char* name : {"gemma4-moe", "gpt-oss", "qwen3.5-moe"}) {
    INFO(std::string(name));
    const fixture_run run(name), weighted(name);
    const words one_step{"--steps", "1", "--no-shuffle"};
    const json plain = run.train(one_step).at(0), &router = run.expected["router"];
    CHECK(plain["idle_experts"] == router["idle_experts"][0]);
    if (!router["aux_loss"].is_null()) {
      CHECK(plain["pooled_router_loss"].get<double>() ==
            doctest::Approx(router["aux_loss"].get<double>()));
    }
    const json other = weighted.train(one_step + words{"--router-loss", "10"}).at(0);
    CHECK(other["loss"] == plain["loss"]);
    CHECK(other["grad_norm"] != plain["grad_norm"]);
  }
}

TEST_CASE("training on the routers' loss lowers it, alike on any split, and resumes") {
  const fixture_run free("qwen3-moe-full"), whole("qwen3-moe-full"), parted("qwen3-moe-full");
  const words weighted = eight_steps + words{"--router-loss", "1"};
  const auto unweighted = free.train(eight_steps), want = whole.train(weighted);
  CHECK(want[7]["router_loss"].get<double>() < unweighted[7]["router_loss"].get<double>() - 0.05);
  // An expert gets at most all tokens, and an even share is 2 in 12.
  CHECK((want[7]["busiest_expert"] > 1 && want[7]["busiest_expert"] <= 6));
  const words split{"--devices", "cpu:0,cpu:1", "--micro-batches", "3", "--recompute", "--resume"};
  parted.train(weighted + split + words{"--steps", "3"});
  const auto got = parted.train(weighted + split);
  check_steps(got, want);
  for (std::size_t i = 0; i < got.size(); ++i)
    CHECK(got[i]["router_loss"].get<double>() ==
          doctest::Approx(want[i]["router_loss"].get<double>()));
  check_refusal(fixture_run("qwen3").attempt({"--router-loss", "1"}), {"no experts"});
}
