// The end of a process whose devices are still at work.
#include <berth/ops/matmul.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include "support/program.hpp"

using namespace berth;
using namespace testing;

TEST_CASE("GEMMs are left in the queue" * doctest::skip()) {
  const auto x = ones<float, cpu<0>>({512, 512});
  CHECK(to_vector(matmul(x, x))[0] == 512);
  for (int i = 0; i < 40; ++i) matmul(x, x);
}

TEST_CASE("a program may return from main with GEMMs in the queue") {
  const outcome result =
      running_program({"/proc/self/exe", "--no-skip", "--test-case=GEMMs are left in the queue"})
          .wait();
  CHECK(result.code == 0);
  check_mentions(result.out, {"1 passed"});
}
