#include <berth/detail/backend/cpu/pool.hpp>

#include <unistd.h>

#include <cstring>
#include <future>
#include <random>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

#ifndef BERTH_ADDRESS_SANITIZER  // which turns the pool off
namespace {

constexpr std::size_t mib = 1 << 20;
constexpr auto compute = detail::stream_kind::compute;

/// Resident memory, as the operating system reports it.
std::size_t resident_bytes(char* data, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  std::vector<unsigned char> flags(bytes / page);
  REQUIRE(mincore(data, bytes, flags.data()) == 0);
  return page * static_cast<std::size_t>(std::ranges::count_if(
                    flags, [](unsigned char flag) { return (flag & 1) != 0; }));
}

}  // namespace

TEST_CASE("the pool's freed blocks serve blocks of other sizes") {
  detail::work_queue queue;
  detail::host_pool pool(queue);
  std::vector<char*> blocks(8);
  for (char*& block : blocks) block = pool.take(mib, compute).data;
  for (const std::size_t i : {1U, 7U, 3U, 0U, 2U, 6U, 4U, 5U}) pool.give(blocks[i], mib, {});
  CHECK(pool.take(5 * mib, compute).data == blocks[0]);
  CHECK(pool.take(3 * mib, compute).data == blocks[5]);
  CHECK(queue.latest() == 0);
  CHECK((pool.contains(blocks[7] + 1) && !pool.contains(&queue)));
}

TEST_CASE("the pool releases the pages of a gap that is too small to use") {
  detail::work_queue queue;
  detail::host_pool pool(queue);
  char* gap = pool.take(32 * mib, compute).data;
  char* kept = pool.take(mib, compute).data;
  std::memset(gap, 1, 32 * mib);
  std::memset(kept, 2, mib);
  pool.give(gap, 32 * mib, {});
  CHECK(pool.take(33 * mib, compute).data != gap);
  queue.wait(queue.latest());
  CHECK(resident_bytes(gap, 32 * mib) <= 10 * mib);
  CHECK(std::count(kept, kept + mib, 2) == mib);
}

TEST_CASE("the pool leaves a block to its copy while there is room, and then waits for the copy") {
  detail::work_queue queue;
  detail::work_queue copies;
  detail::host_pool pool(queue);
  std::promise<void> may_copy;
  const detail::event copy = std::make_shared<detail::cpu_event>(
      copies, copies.push([&] { may_copy.get_future().wait(); }));
  char* sent = pool.take(16 * mib, compute).data;
  pool.give(sent, 16 * mib, {&copy, 1});
  char* other = pool.take(mib, compute).data;
  CHECK((other != sent && queue.latest() == 0));
  pool.give(other, mib, {});
  const auto again = pool.take(16 * mib, compute);
  CHECK((again.data == sent && !queue.passed(again.ticket)));
  may_copy.set_value();
  queue.wait(again.ticket);
}

TEST_CASE("blocks of any size, freed in any order, keep their contents") {
  detail::work_queue queue;
  detail::host_pool pool(queue);
  std::mt19937 random(1);
  std::vector<std::span<char>> live(24);
  std::size_t spoiled = 0;
  for (int round = 0; round < 600; ++round) {
    const std::size_t slot = random() % live.size();
    const auto mark = static_cast<char>(slot + 1);
    if (const auto old = live[slot]; !old.empty()) {
      for (std::size_t at = 0; at < old.size(); at += 1 << 14) spoiled += old[at] != mark;
      spoiled += old.back() != mark;
      pool.give(old.data(), old.size(), {});
    }
    const std::size_t size = 1 + (random() % (16 * mib) >> random() % 12);
    live[slot] = {pool.take(size, round % 5 == 0 ? detail::stream_kind::copy : compute).data, size};
    queue.wait(queue.latest());
    for (std::size_t at = 0; at < size; at += 1 << 14) live[slot][at] = mark;
    live[slot].back() = mark;
  }
  CHECK(spoiled == 0);
  CHECK(queue.latest() > 0);  // pages were released in between
  CHECK(pool.take(std::size_t{1} << 60, compute).data == nullptr);
}
#endif
