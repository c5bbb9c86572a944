// whisper over ranks. In its second step, only rank 0 has a clip.
#include <ranks/job.hpp>
#include <support/program.hpp>
#include <support/tiny_whisper.hpp>

using namespace testing;

TEST_CASE("whisper takes the same steps on two ranks, also with its matrices frozen in NF4") {
  const tiny_whisper model;
  const auto losses = [&](int ranks, const char* format) {
    std::filesystem::remove_all(model.out());
    const job run(text(mpirun(ranks), "env CUDA_VISIBLE_DEVICES= ", shell_word(BERTH_WHISPER), " ",
                       shell_word(model.folder()), " ", shell_word(model.data()), " ",
                       shell_word(model.out()), format));
    REQUIRE_MESSAGE(run.status == 0, run.output);
    return losses_in(run.output);
  };
  CHECK(largest_error(losses(2, ""), tiny_whisper::expected_losses()) < 1e-5);
  const std::vector<double> alone = losses(1, " nf4");
  CHECK(largest_error(alone, tiny_whisper::expected_losses()) > 1e-4);
  CHECK(relative_error(alone, tiny_whisper::expected_losses()) < 0.1);
  CHECK(largest_error(losses(2, " nf4"), alone) < 1e-5);
  const auto names = berth::safetensors_file(model.out() / "model.safetensors").names();
  CHECK(std::ranges::count(names, "encoder.conv1.weight") == 1);
  CHECK(std::ranges::count(names, "encoder.layers.0.fc1.weight") == 0);
}
