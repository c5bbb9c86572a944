// whisper on a tiny checkpoint. tests/reference holds it against transformers on a real one.
#include <berth/io/checkpoint.hpp>

#include "support/program.hpp"
#include "support/tiny_whisper.hpp"

using namespace testing;

TEST_CASE("whisper takes transformers' steps, and saves all weights") {
  const tiny_whisper model;
  const outcome result = running_program({BERTH_EXAMPLES_BUILD_DIR "/whisper", model.folder(),
                                          model.data(), model.out()})
                             .wait();
  CHECK(largest_error(losses_in(result), tiny_whisper::expected_losses()) < 1e-5);
  const berth::checkpoint before(model.folder()), after(model.out());
  CHECK(after.names() == before.names());
  for (const std::string& name : after.names()) {
    INFO(name);
    CHECK((after.fingerprint(name) == before.fingerprint(name)) ==
          (name == "model.encoder.embed_positions.weight"));
  }
}
