// finetune's --split and --max-memory, on the built-in model of four blocks.
#include "support/program.hpp"
#include "support/prompts.hpp"

using namespace testing;

namespace {

outcome run(const words& flags) {
  const char* program = BERTH_EXAMPLES_BUILD_DIR "/finetune";
  const words start{program, "--devices", "cpu:0,cpu:1", "--steps", "2"};
  return running_program(start + flags).wait();
}

}  // namespace

TEST_CASE("the plan follows --split and --max-memory") {
  const std::vector<std::pair<words, words>> cases{
      {{}, {"embedding, blocks 0-1, head", "blocks 2-3"}},
      {{"--split", "sequential"}, {"blocks 0-3", "no block"}},
      {{"--split", "1, 3"}, {"block 0,", "blocks 1-3"}},
      {{"--max-memory", "1.5GiB,5 mb"}, {"blocks 0-2", "block 3", "1.5 GiB", "4.8 MiB"}}};
  for (const auto& [flags, shown] : cases) {
    const outcome result = run(flags);
    CHECK(result.code == 0);
    check_mentions(result.out, shown);
  }
}

TEST_CASE("a bad --split or --max-memory is refused") {
  for (const char* split : {"even", "1,2", "4", "5,-1", "2,2,", "2.0,2"})
    check_refusal(run({"--split", split}), {"--split", split});
  for (const char* sizes : {"10", "GiB", "0GB", "-1GB", "nanGB", "1GB,", "1GB,1GB,1GB", "1 parsec"})
    check_refusal(run({"--max-memory=" + std::string(sizes)}), {"--max-memory", sizes});
}

TEST_CASE("the planner chooses what fits the enforced limit, says so, and changes no loss") {
  const auto loss_with = [](const words& flags, const words& shown) {
    const scratch_folder folder;
    const outcome result = run(words{"--lora-rank", "4", "--log", folder.path() / "log"} + flags);
    REQUIRE_MESSAGE(result.code == 0, result.error);
    check_mentions(result.out, shown);
    CHECK((result.out.find("the planner has") == std::string::npos) == shown.empty());
    return json_lines(folder.path() / "log").at(1)["loss"].get<double>();
  };
  const double want = loss_with({"--micro-batches", "1"}, {});
  CHECK(loss_with({"--max-memory", "6MiB"}, {"has chosen --micro-batches 8\n"}) ==
        doctest::Approx(want));
  const words whole_batch{"--max-memory", "9MiB", "--micro-batches", "1"};
  CHECK(loss_with(whole_batch, {"has chosen --recompute\n"}) == doctest::Approx(want));
  check_refusal(run(whole_batch + words{"--lora-rank", "4", "--no-recompute"}),
                {"does not fit", "--recompute"});
}

TEST_CASE("each remedy for a model that does not fit works, within the enforced limit") {
  for (const words& flags :
       {words{"--max-memory", "8MiB", "--split", "4,0"}, words{"--max-memory", "3MiB"},
        words{"--max-memory", "4MiB", "--lora-rank", "4", "--micro-batches", "1"}}) {
    const outcome refused = run(flags);
    check_refusal(refused, {"does not fit", "more than its limit", "it would fit with --"});
    std::istringstream advice(refused.error.substr(refused.error.find("fit with ") + 9));
    for (std::string remedy;
         std::getline(advice, remedy, ',') && !remedy.starts_with(" or a higher");) {
      std::istringstream pieces(remedy);
      words more;
      for (std::string word; pieces >> word;) {
        if (word != "or" && word != "and") more.push_back(word);
      }
      const outcome result = run(flags + more);
      INFO(remedy, ": ", result.error);
      CHECK(result.code == 0);
    }
  }
}
