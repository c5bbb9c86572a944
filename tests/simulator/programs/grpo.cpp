// grpo on simulated cards.
#include <nlohmann/json.hpp>

#include <regex>
#include <support/program.hpp>
#include <support/prompts.hpp>

using namespace testing;

namespace {

struct grpo_result {
  std::vector<double> losses, norms;  ///< by step
  nlohmann::json counts;              ///< the simulator's
};

grpo_result run_grpo(const std::string& device, const std::string& cards, const words& more = {}) {
  const scratch_folder folder;
  const auto data = folder.path() / "data.jsonl", counts = folder.path() / "counts.json";
  std::ofstream(data) << R"({"input_ids":[1,5,9],"group":0,"reward":1})" << '\n'
                      << R"({"input_ids":[1,7,3],"group":0,"reward":0})" << '\n';
  const words environment{"env", "BERTH_SIMULATOR_CARDS=" + cards,
                          "BERTH_SIMULATOR_COUNTS=" + counts.string()};
  const words command{BERTH_SIMULATED_GRPO,
                      "--model",
                      fixtures() / "models/nf4-double",
                      "--data",
                      data,
                      "--devices",
                      device,
                      "--steps",
                      "2",
                      "--lr",
                      "1e-3"};
  const outcome run = running_program(environment + command + more).wait();
  INFO(run.out, run.error);
  REQUIRE(run.code == 0);
  grpo_result result;
  const std::regex step("loss (\\S+), gradient norm (\\S+)");
  for (std::sregex_iterator line(run.out.begin(), run.out.end(), step), end; line != end; ++line) {
    result.losses.push_back(std::stod((*line)[1]));
    result.norms.push_back(std::stod((*line)[2]));
  }
  if (device != "cpu:0") result.counts = nlohmann::json::parse(contents_of(counts));
  return result;
}

}  // namespace

TEST_CASE("grpo computes in f16 before sm_80, and takes the CPU's steps") {
  const grpo_result want = run_grpo("cpu:0", "75");
  const grpo_result got = run_grpo("cuda:0", "75");
  CHECK(got.counts.at("f16_gemms").get<long>() > 0);
  CHECK(got.counts.at("bf16_gemms").get<long>() == 0);
  REQUIRE(want.losses.size() == 2);
  CHECK(relative_error(got.losses, want.losses) < 0.02);
  CHECK(relative_error(got.norms, want.norms) < 0.02);
}

TEST_CASE("grpo tries a step again when its f16 gradients overflow") {
  const words steep{"--beta", "1e4"};
  const grpo_result got = run_grpo("cuda:0", "75", steep);
  CHECK(got.counts.at("f16_gemms").get<long>() >
        run_grpo("cuda:0", "75").counts.at("f16_gemms").get<long>());
  CHECK(relative_error(got.norms, run_grpo("cpu:0", "75", steep).norms) < 0.02);
}

TEST_CASE("grpo computes in bf16 from sm_80 on") {
  const grpo_result got = run_grpo("cuda:0", "80");
  CHECK(got.counts.at("bf16_gemms").get<long>() > 0);
  CHECK(got.counts.at("f16_gemms").get<long>() == 0);
  CHECK(relative_error(got.norms, run_grpo("cpu:0", "80").norms) < 0.1);
}

TEST_CASE("grpo samples and steps in f16 on two sm_75 cards, as the CPU does") {
  const scratch_folder folder;
  const auto data = folder.path() / "prompts", log = folder.path() / "log",
             counts = folder.path() / "counts";
  write_prompts(data, 0, 2);
  const auto first_step = [&](const char* devices) {
    const outcome run = running_program({"env",
                                         "BERTH_SIMULATOR_CARDS=75",
                                         "BERTH_SIMULATOR_COUNTS=" + counts.string(),
                                         BERTH_SIMULATED_GRPO,
                                         "--model",
                                         fixtures() / "models/nf4-double",
                                         "--data",
                                         data,
                                         "--devices",
                                         devices,
                                         "--reward-command",
                                         "seq 4",
                                         "--samples",
                                         "2",
                                         "--new-tokens",
                                         "3",
                                         "--beta",
                                         "0.1",
                                         "--steps",
                                         "1",
                                         "--log",
                                         log})
                            .wait();
    INFO(run.out, run.error);
    REQUIRE(run.code == 0);
    return column_of(json_lines(log), "grad_norm");
  };
  const std::vector<double> want = first_step("cpu:0");
  CHECK(want.at(0) > 0);
  CHECK(relative_error(first_step("cuda:0,cuda:1"), want) < 0.02);
  const auto products = nlohmann::json::parse(contents_of(counts));
  CHECK(products.at("f16_gemms").get<long>() > 0);
  CHECK(products.at("bf16_gemms").get<long>() == 0);
}
