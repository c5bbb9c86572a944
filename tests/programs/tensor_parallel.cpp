// The example of a block that is sharded over two devices.
#include "support/program.hpp"

using namespace testing;

TEST_CASE("tensor_parallel learns its task") {
  const outcome result = running_program({BERTH_EXAMPLES_BUILD_DIR "/tensor_parallel"}).wait();
  INFO(result.out, result.error);
  REQUIRE(result.code == 0);
  CHECK(std::stod(result.out.substr(result.out.find("loss ") + 5)) > 3);
  CHECK(std::stod(result.out.substr(result.out.rfind("loss ") + 5)) < 0.1);
}
