// mbarrier, after the PTX manual. Its state is kept beside the shared memory, where a GPU's is
// opaque.
#include <simulator/runtime/in_flight.hpp>

namespace simulator {
namespace {

constexpr u32 largest_count = (1 << 20) - 1;

void arrive(barrier_state& barrier) {
  insist(barrier.missing_arrivals > 0, "arrives at a barrier whose phase has all its arrivals");
  --barrier.missing_arrivals;
  barrier.settle();
}

}  // namespace

void barrier_state::settle() {
  if (missing_arrivals != 0 || missing_bytes != 0) return;
  missing_arrivals = arrivals;
  parity ^= 1;
  wake(waiting);
}

barrier_state& barrier_in(unsigned rank, const u64& barrier) {
  insist(is_running(rank), "uses a barrier of rank ", rank, ", which may not be running");
  auto& barriers = in_flight().barriers;
  const auto found = barriers.find({rank, berth::detail::hopper::shared_address(&barrier)});
  insist(found != barriers.end(), "uses a barrier that is not initialised");
  insist(rank == this_thread().rank || found->second.published,
         "uses another block's barrier, which no fence has published");
  return found->second;
}

}  // namespace simulator

namespace berth::detail::hopper {

using namespace simulator;

void init_barrier(u64& barrier, u32 arrivals) {
  insist(arrivals >= 1 && arrivals <= largest_count, "makes a barrier for ", arrivals, " arrivals");
  const auto count = static_cast<int>(arrivals);
  const std::pair place{this_thread().rank, shared_address(&barrier)};
  const barrier_state fresh{.arrivals = count, .missing_arrivals = count};
  insist(in_flight().barriers.emplace(place, fresh).second, "initialises a barrier again");
}

void publish_barriers() {
  for (auto& [place, barrier] : in_flight().barriers)
    barrier.published = barrier.published || place.first == this_thread().rank;
}

void arrive_expecting(u64& barrier, u32 bytes) {
  barrier_state& own = barrier_in(this_thread().rank, barrier);
  own.missing_bytes += bytes;
  insist(own.missing_bytes <= largest_count, "expects more bytes than a barrier can count");
  arrive(own);
}

void arrive_in_block(u64& barrier, u32 rank) { arrive(barrier_in(rank, barrier)); }

void wait(u64& barrier, u32 parity) {
  insist(parity <= 1, "waits for a parity of ", parity);
  barrier_state& own = barrier_in(this_thread().rank, barrier);
  while (own.parity == parity) sleep_in(own.waiting);
}

}  // namespace berth::detail::hopper
