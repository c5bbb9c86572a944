// grpo from prompts, on two ranks.
#include <ranks/job.hpp>
#include <support/prompts.hpp>

using namespace testing;

namespace {

struct grpo_files : scratch_folder {
  grpo_files() {
    write_prompts(path() / "prompts", 0, 40);
    write_prompts(path() / "unseen", 40, 9);
  }

  job run(int ranks, const std::string& more) const {
    return job(text(mpirun(ranks), shell_word(BERTH_GRPO), " --model ",
                    shell_word(fixtures() / "models/nf4-double"), " --data ",
                    shell_word(path() / "prompts"), " --out ", shell_word(path() / "out"),
                    " --log ", shell_word(path() / "log"),
                    " --devices cpu:0 --batch 3 --new-tokens 8 --lr 1e-3 ", more));
  }

  std::vector<nlohmann::json> train(int ranks, const std::string& more) const {
    const job done = run(ranks, "--reward overlap " + more);
    INFO(done.output);
    REQUIRE(done.status == 0);
    return json_lines(path() / "log");
  }
};

}  // namespace

TEST_CASE("a tiny model in NF4 learns by GRPO on two ranks") {
  const grpo_files files;
  const auto unseen = column_of(files.train(2, "--steps 40 --batch 6 --lr 3e-3 --eval " +
                                                   shell_word(files.path() / "unseen")),
                                "eval_reward");
  REQUIRE(unseen.size() == 2);
  CHECK(unseen[1] > 2 * unseen[0]);
}

TEST_CASE("two split ranks take the GRPO steps of one, also where a rank has no prompt") {
  // From a new adapter, one gradient lies near AdamW's epsilon, which magnifies its rounding.
  const std::string start = " --adapter " + shell_word(fixtures() / "train/nf4-double/adapter");
  for (const std::string& flags : {"--steps 3 --beta 0.1" + start, "--steps 2 --batch 1" + start}) {
    const auto want = grpo_files().train(1, flags);
    for (const char* more : {"", " --shard-weights"}) {
      const auto got = grpo_files().train(2, text(flags, " --devices cpu:0,cpu:1", more));
      CHECK(column_of(got, "tokens") == column_of(want, "tokens"));
      for (const char* key : {"reward", "loss"})
        CHECK(largest_error(column_of(got, key), column_of(want, key)) < 1e-5);
      CHECK(relative_error(column_of(got, "grad_norm"), column_of(want, "grad_norm")) < 1e-4);
    }
  }
}

TEST_CASE("a reward command that fails on one rank ends both, and the steps so far are kept") {
  const grpo_files files;
  files.train(2, "--steps 1");
  const std::string saved = contents_of(files.path() / "out/training_state.safetensors");
  const std::string mark = shell_word(files.path() / "mark");
  std::ofstream(files.path() / "reward")
      << "if [ $OMPI_COMM_WORLD_RANK = 1 ]; then test -e " << mark << " && exit 7; touch " << mark
      << "; fi; sed s/.*/1/";
  files
      .run(2,
           "--steps 5 --resume --reward-command \"sh " + shell_word(files.path() / "reward") + "\"")
      .check_failed({"rank 1: the reward command", "status 7", "saved step 2"});
  CHECK(contents_of(files.path() / "out/training_state.safetensors") == saved);
  CHECK(exists(files.path() / "out/failed/training_state.safetensors"));
}
