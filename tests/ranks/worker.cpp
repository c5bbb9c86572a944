// One rank of a test job: `worker SCENARIO DEVICES`. jobs.cpp starts it and reads what it prints.
#include <berth/nn/recompute.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/layout.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/parallel/collectives.hpp>
#include <berth/parallel/gradient_reducer.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <netdb.h>

#include <csignal>
#include <ranks/worker.hpp>

using namespace berth;
using floats = std::vector<float>;

namespace {

template <class T, class D>
void check_type(const communicator<D>& ranks) {
  const auto values = [](const tensor<T, D>& x) { return to_vector(cast<float>(x)); };
  const auto me = static_cast<float>(ranks.rank());
  const auto n = static_cast<float>(ranks.size());
  const auto x = cast<T>(from_vector<float, D>({me, 7 - me}));
  EXPECT(values(ranks.all_reduce(x)) == floats{n * (n - 1) / 2, 7 * n - n * (n - 1) / 2});
  EXPECT(values(ranks.all_reduce(x, collective_op::max)) == floats{n - 1, 7});
  EXPECT(values(ranks.all_reduce(x, collective_op::min)) == floats{0, 8 - n});
  EXPECT(values(ranks.broadcast(x, ranks.size() - 1)) == floats{n - 1, 8 - n});
  floats all{0, 7, 1, 6, 2, 5, 3, 4};
  all.resize(2 * static_cast<std::size_t>(ranks.size()));
  const auto gathered = ranks.all_gather(x);
  EXPECT(gathered.shape() == shape{ranks.size(), 2} && values(gathered) == all);
  EXPECT(values(x) == floats{me, 7 - me});

  // Rank r's piece for rank s is {s, r}.
  floats sent, got;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const auto other = static_cast<float>(rank);
    sent.insert(sent.end(), {other, me});
    got.insert(got.end(), {me, other});
  }
  const auto pieces = cast<T>(from_vector<float, D>(sent, {ranks.size(), 2}));
  EXPECT(values(ranks.all_to_all(pieces)) == got);
  EXPECT(values(ranks.reduce_scatter(pieces)) == floats{n * me, n * (n - 1) / 2});
  EXPECT(values(ranks.reduce_scatter(pieces, collective_op::max)) == floats{me, n - 1});
}

/// A collective is linear, so over all ranks sum(f(x) * y) = sum(x * the gradient that y gives).
template <class D>
void gradients(const communicator<D>& ranks) {
  using input = tensor<float, D>;
  const auto seed = static_cast<std::uint64_t>(ranks.rank());
  const auto total = [&](const input& x) { return to_scalar(ranks.all_reduce(sum(x))); };
  const auto x = trainable(random_normal<float, D>({ranks.size(), 3}, seed));
  for (const input& made : {all_reduce(ranks, x), all_gather(ranks, x), reduce_scatter(ranks, x),
                            all_to_all(ranks, x), broadcast(ranks, x, ranks.size() - 1)}) {
    const auto y = random_normal<float, D>(made.shape(), 10 + seed);
    x.zero_grad();
    backward(made, y);
    EXPECT(std::abs(total(made * y) - total(x * x.grad())) < 1e-4F);
  }
  // Every rank has the same loss, which is the sum over the ranks of (rank + 1) * w.
  const auto w = trainable(ones<float, D>({}));
  const auto loss = all_reduce_value(ranks, all_reduce_gradient(ranks, w) * (ranks.rank() + 1));
  backward(loss);
  EXPECT(to_scalar(w.grad()) == to_scalar(loss) &&
         2 * to_scalar(loss) == static_cast<float>(ranks.size() * (ranks.size() + 1)));
  EXPECT(throws([&] { return ranks.all_to_all(zeros<float, D>({9})); },
                "does not start with an axis"));
}

template <class D, class Other>
void collectives() {
  const communicator<D> ranks;
  const communicator<Other> second;
  const int me = ranks.rank();
  const int size = ranks.size();
  const auto n = static_cast<float>(size);
  check_type<float>(ranks);
  check_type<bf16>(second);
  check_type<f16>(ranks);
  check_type<std::int32_t>(second);
  check_type<std::uint8_t>(ranks);
  gradients(second);
  const std::int64_t large = (std::int64_t{1} << 60) + 1;
  EXPECT(to_vector(ranks.all_reduce(full<std::int64_t, D>({}, large)))[0] == large * size);
  const auto negative = full<std::int8_t, D>({}, static_cast<std::int8_t>(-me));
  EXPECT(to_vector(ranks.all_reduce(negative, collective_op::min))[0] == 1 - size);
  const auto last = full<bool, D>({}, me == size - 1);
  EXPECT(to_vector(ranks.all_reduce(last, collective_op::max))[0]);
  EXPECT(throws([&] { return ranks.all_reduce(last); }, "bools have no sum"));
  EXPECT(throws([&] { return ranks.broadcast(last, size); }, "the root is"));
  EXPECT(ranks.all_gather(zeros<float, D>({0, 3})).shape() == shape{size, 0, 3});
  const auto strided = transpose(from_vector<float, D>({1, 2, 3, 4}, {2, 2}));
  EXPECT(to_vector(ranks.all_reduce(strided)) == floats{n, 3 * n, 2 * n, 4 * n});
  if (size == 1) return;

  // A source that is overwritten or freed while its collective is still queued.
  const auto reused = ones<float, D>({1 << 18});
  const auto first = ranks.all_reduce(reused);
  transfer(zeros<float, D>({1 << 18}), reused);
  const auto chained = second.all_reduce(transfer<Other>(ranks.all_reduce(first + 1.0F)));
  EXPECT(to_vector(chained) == floats(1 << 18, n * n * (n + 1)));
  ranks.barrier();
}

/// Loss = (rank + 1) * sum(x * tied * a * a * b * tied), of which `a` is in two recomputed parts.
template <class D, class Other>
struct model {
  tensor<float, D> unused = trainable(ones<float, D>({3}));
  tensor<float, D> tied = trainable(full<float, D>({2}, 2));
  tensor<float, Other> a = trainable(full<float, Other>({2}, 3));
  tensor<float, Other> b = trainable(full<float, Other>({2}, 5));
  parameter_list list{{"unused", unused}, {"tied", tied}, {"a", a}, {"b", b}, {"head", tied}};

  auto middle() const {
    const auto part = [this](const tensor<float, Other>& x) { return x * a; };
    return recompute(part, recompute(part, transfer<Other>(ones<float, D>({2}) * tied)));
  }
  auto loss(const tensor<float, Other>& x, int rank) const {
    return sum(transfer<D>(x * b) * tied) * static_cast<float>(rank + 1);
  }

  /// `weight` is the sum of rank + 1 over all backward passes of all ranks.
  void check(int weight) const {
    const auto w = static_cast<float>(weight);
    EXPECT(to_vector(tied.grad()) == floats(2, 180 * w));
    EXPECT(to_vector(a.grad()) == floats(2, 120 * w));
    EXPECT(to_vector(b.grad()) == floats(2, 36 * w));
    EXPECT(to_vector(unused.grad()) == floats(3, 0));
    tied.zero_grad(), a.zero_grad(), b.zero_grad(), unused.zero_grad();
  }
};

template <class D, class Other>
void reducer() {
  const model<D, Other> net;
  gradient_reducer fine(net.list, {}, 1);
  gradient_reducer coarse(net.list);
  const communicator<D> ranks;
  const int me = ranks.rank();
  const int all = ranks.size() * (ranks.size() + 1) / 2;
  const std::size_t many = ranks.size() > 1 ? 1 : 0;
  EXPECT(fine.buckets() == 4 * many && coarse.buckets() == 2 * many);

  // In stages, after an earlier micro-batch. The second round must not wait on the host.
  for (int round = 0; round < 2; ++round) {
    const long waits = waits_so_far();
    backward(net.loss(net.middle(), me));
    const auto cut = net.middle();
    const auto loss = net.loss(cut, me);
    tensor<float, Other> gradient;
    fine.overlap([&] { gradient = backward(loss, until(cut)); });
    EXPECT(fine.buckets_started() == many);  // b, while the tied weight has a use to come
    fine.overlap([&] { backward(cut, gradient); });
    EXPECT(fine.buckets_started() == 3 * many);
    EXPECT(many == 0 || throws([&] { return ranks.all_reduce(loss); }, "finish first"));
    fine.finish();
    const auto count = ranks.all_reduce(full<std::int64_t, D>({}, me + 1));
    EXPECT(round == 0 || waits_so_far() == waits);
    EXPECT(to_vector(count)[0] == all);
    net.check(2 * all);
  }

  // Rank 0 has no rows.
  if (me > 0) coarse.overlap([&] { backward(net.loss(net.middle(), me)); });
  coarse.finish();
  net.check(all - 1);

  if (many == 0) return;
  fine.overlap([&] { backward(net.loss(net.middle(), me)); });
  backward(sum(net.b));
  EXPECT(throws([&] { fine.finish(); }, "a gradient for b arrived after its bucket had left"));
}

/// Rank 0 stalls in the middle of its backward pass until rank 1 has the sum of the first bucket.
/// Rank 1 joins only after rank 0 has queued all, so any wait on the host would hang both.
void overlap(const std::filesystem::path& folder) {
  using D = cpu<0>;
  const auto early = trainable(ones<float, D>({2}));
  const auto late = trainable(ones<float, D>({2}));
  gradient_reducer sums({{"early", early}, {"late", late}}, {}, 1);
  const int me = communicator<D>().rank();
  const auto cut = early * 2.0F;
  const auto loss = sum(cut * late);
  if (me == 1) await_file(folder / "queued");
  tensor<float, D> gradient;
  sums.overlap([&] { gradient = backward(loss, until(cut)); });
  if (me == 0) enqueue<D>([=] { await_file(folder / "summed"); });
  sums.overlap([&] { backward(cut, gradient); });
  sums.finish();
  if (me == 0) touch(folder / "queued");
  EXPECT(to_vector(late.grad()) == floats{4, 4});
  if (me == 1) touch(folder / "summed");
  EXPECT(to_vector(early.grad()) == floats{4, 4});
}

/// mpirun wakes a rank before it kills it.
[[noreturn]] void stay_stopped() {
  while (true) std::raise(SIGSTOP);
}

/// Rank 1 goes wrong after the first collective. No rank may get through the second.
template <class D>
void mishap(std::string_view what) {
  if (what == "absent" && read_launcher().rank == 1) stay_stopped();
  const communicator<D> ranks;
  ranks.barrier();
  const bool faulty = ranks.rank() == 1;
  if (faulty && what == "killed") std::raise(SIGKILL);
  if (faulty && what == "stopped") stay_stopped();
  if (faulty && what == "throws") throw file_error("the disk is full");
  if (faulty && what == "leaves") return;
  to_vector(ranks.all_reduce(ones<float, D>({faulty ? 5 : 4})));
  std::puts("got through");
}

/// The ranks of one job all have the same `mark`, a letter.
template <class D>
void meet(char mark) {
  const communicator<D> ranks;
  for (const std::int32_t other : to_vector(ranks.all_gather(full<std::int32_t, D>({}, mark))))
    detail::require(other == mark, "two jobs have mixed");
}

/// No TCP socket of the process, listening or connected, has an address that others can reach.
template <class D>
void stay_on_loopback() {
  const communicator<D> ranks;
  ranks.barrier();
  for (int file = 3; file < 1024; ++file) {
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    std::array<char, NI_MAXHOST> name{};
    if (getsockname(file, address, &size) != 0 || storage.ss_family == AF_UNIX ||
        getnameinfo(address, size, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST) != 0)
      continue;
    const std::string_view host = name.data();
    detail::require(host == "127.0.0.1" || host == "::1", "a socket has the address ", host);
  }
  ranks.barrier();
}

template <class D, class Other>
void run(std::string_view scenario) {
  if (scenario == "loopback") return stay_on_loopback<D>();
  if (scenario.starts_with("meet-")) return meet<D>(scenario.back());
  if (scenario == "two-ranks") return adopt_two_ranks();
  if (scenario == "sharding") return check_sharding(D{});
  if (scenario != "all") return mishap<D>(scenario);
  collectives<D, Other>();
  check_adoption(D{});
  reducer<D, Other>();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  if (words.at(0) == "overlap") {
    overlap(words.at(1));
  } else if (words[0] == "reading") {
    for (std::size_t i = 1; i < words.size(); ++i) check_sharded_reading(words[i]);
  } else {
    bind_devices(words.at(1));
    if (words[1].starts_with("cpu"))
      run<cpu<0>, cpu<1>>(words[0]);
    else
      run<gpu<0>, gpu<1>>(words[0]);
  }
  std::printf("rank %d passed\n", read_launcher().rank);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  abandon_ranks();
  return 1;
}
