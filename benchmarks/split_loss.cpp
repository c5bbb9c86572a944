// Times the fused loss with its head on two CPU devices of one core each, beside one such device.
//   split_loss [--rounds N]
#include <berth/ops/functions.hpp>
#include <berth/parallel/split_loss.hpp>
#include <berth/tensor/autograd.hpp>
#include <berth/tensor/create.hpp>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;

namespace {

using A = cpu<0>;
using B = cpu<1>;
constexpr std::int64_t rows = 1024, depth = 576, vocabulary = 49152;

auto random_head() { return random_normal<float, A>({vocabulary, depth}, 2, 0, 0.1F); }

/// Everything on the fuller device counts: the head, the gradients and the workspace.
template <class MakePass>
double peak_mib(MakePass make) {
  const auto pass = make();
  reset_peak_memory<A>();
  reset_peak_memory<B>();
  pass();
  return static_cast<double>(std::max(memory_usage<A>().peak, memory_usage<B>().peak)) / (1 << 20);
}

void measure(bool trained, int rounds) {
  const auto hidden = trainable(random_normal<float, A>({rows, depth}, 1));
  const auto labels = cast<std::int64_t>(random_uniform<float, A>({rows}, 3, 0, vocabulary - 1));
  const auto whole = [&]() -> std::function<void()> {
    return [&, head = trained ? trainable(random_head()) : random_head()] {
      backward(linear_cross_entropy(hidden, head, labels));
      head.zero_grad();
    };
  };
  const auto split = [&]() -> std::function<void()> {
    const auto parts = shard<A, B>(random_head(), 0);
    return [&, head = trained ? trainable(parts) : parts] {
      backward(
          sum_on<A>(linear_cross_entropy(replicate<A, B>(hidden), head, replicate<A, B>(labels))));
      head.zero_grad();
    };
  };
  const double one = peak_mib(whole), two = peak_mib(split);
  const auto found =
      benchmark::take_turns<A, B>({{"one device", whole()}, {"two", split()}}, rounds);
  std::printf(
      "%s head: %.0f ms on one device and %.0f ms on two, %.2f x as fast; %.0f MiB and %.0f MiB on "
      "each, %.2f of it\n",
      trained ? "trained" : "frozen", 1e3 * found[0].seconds, 1e3 * found[1].seconds,
      found[0].seconds / found[1].seconds, one, two, two / one);
}

}  // namespace

int main(int argc, char** argv) try {
  int rounds = 9;
  detail::require(benchmark::read_flags(argc, argv, {{"--rounds", &rounds}}),
                  "usage: split_loss [--rounds N]");
  set_threads<A>(1);
  set_threads<B>(1);
  measure(true, rounds);
  measure(false, rounds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "split_loss: %s\n", error.what());
  return 1;
}
