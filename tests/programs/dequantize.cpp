#include <berth/io/safetensors.hpp>
#include <berth/tensor/host.hpp>

#include <iterator>

#include "support/program.hpp"

using namespace testing;
namespace fs = std::filesystem;

namespace {
const std::string program = BERTH_EXAMPLES_BUILD_DIR "/dequantize";
}

DEVICE_TEST("dequantize writes exactly the expected values of every model") {
  const scratch_folder folder;
  const fs::path out = folder.path() / "plain.safetensors";
  int compared = 0;
  for (const auto& entry : fixtures_in("expected")) {
    const fs::path model = model_of(entry);
    CAPTURE(model);
    REQUIRE(
        running_program({program, model, out, "--device", to_string(berth::device_id{D::kind, 0})})
            .wait()
            .code == 0);
    const berth::safetensors_file got(out);
    const berth::safetensors_file want(entry);
    for (const std::string& name : want.names()) {
      CHECK(got.raw<float>(name) == to_vector(want.load<float, berth::cpu<0>>(name)));
      ++compared;
    }
  }
  CHECK(compared > 100);
}

TEST_CASE("dequantize refuses each damaged checkpoint in one line, and writes nothing") {
  const scratch_folder folder;
  for (const auto& entry : fixtures_in("bad")) {
    std::ifstream expected(entry / "expect.txt");
    const words mentioned(std::istream_iterator<std::string>(expected), {});
    REQUIRE(!mentioned.empty());
    check_refusal(running_program({program, entry, folder.path() / "out"}).wait(), mentioned);
  }
  CHECK(fs::is_empty(folder.path()));
}

TEST_CASE("dequantize takes ~ for the home folder") {
  const scratch_folder home;
  fs::copy(fixtures() / "models/nf4-double", home.path() / "model");
  running_program({"env", "HOME=" + home.path().string(), program, "~/model", "~/plain"}).wait();
  CHECK(exists(home.path() / "plain"));
}

TEST_CASE("dequantize writes nothing that would replace or hide a part of the checkpoint") {
  const scratch_folder folder;
  fs::copy(fixtures() / "models/nf4-sharded", folder.path());
  for (const char* name :
       {"model.safetensors", "model-00002-of-00004.safetensors", "config.json"}) {
    check_refusal(running_program({program, folder.path(), folder.path() / name}).wait(),
                  {name, "part of the checkpoint"});
  }
}
