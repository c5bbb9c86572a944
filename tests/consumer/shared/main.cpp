#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include "side.hpp"

#include <doctest/doctest.h>

#include <set>
#include <thread>

TEST_CASE("separately compiled parts of a program share one berth") {
  const side first = first_side();
  const side second = second_side();
  first.bind("cpu:3,cpu:5");

  SUBCASE("bindings") {
    CHECK(second.name_of_second() == "cpu<1> (cpu:5)");
    CHECK_THROWS_AS(first.bind("cpu:3,cpu:4"), berth::usage_error);
  }
  SUBCASE("the keys by which a back end finds its kernels") {
    CHECK(first.kernel_keys == second.kernel_keys);
    CHECK(std::set(first.kernel_keys.begin(), first.kernel_keys.end()).size() == 3);
  }
  SUBCASE("queues") {
    std::thread::id workers[2];
    first.enqueue([&] { workers[0] = std::this_thread::get_id(); });
    second.enqueue([&] { workers[1] = std::this_thread::get_id(); });
    second.synchronize();
    CHECK(workers[0] != std::thread::id());
    CHECK(workers[0] == workers[1]);
  }
  SUBCASE("errors of queued work") {
    first.enqueue([] { throw berth::file_error("queued"); });
    CHECK_THROWS_WITH_AS(second.synchronize(), "queued", berth::file_error);
  }
  SUBCASE("memory") {
    const std::size_t before = second.bytes_on_first();
    const on_first x = first.leaf(3);
    CHECK(second.bytes_on_first() > before);
  }
  SUBCASE("the graph, through a transfer") {
    const on_first x = first.leaf(3);
    first.backward(second.square_and_move(x));
    second.backward(first.square_and_move(x));
    CHECK(second.gradient(x) == 12);
  }
  SUBCASE("no_grad") {
    const on_first x = first.leaf(3);
    on_second y;
    first.without_gradients([&] { y = second.square_and_move(x); });
    CHECK_THROWS_WITH_AS(second.backward(y), doctest::Contains("no_grad"), berth::usage_error);
  }
}
