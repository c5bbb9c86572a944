// linear_divergence, forward and backward, beside its GEMMs. divergence_peers.py has the peers.
//   divergence [--device cpu:0|cuda:0] [--tokens N] [--rounds N]
#include <berth/detail/backend/multiply.hpp>
#include <berth/loss/linear_divergence.hpp>
#include <berth/tensor/create.hpp>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;
using detail::access;
using detail::i64;

namespace {

/// On a CPU, SmolLM2-360M teaches SmolLM2-135M. On a GPU, Llama-3.1-70B teaches Llama-3.1-8B.
template <class T, class D>
void measure(i64 rows, int rounds, bool trained) {
  const i64 vocabulary = Gpu<D> ? 128'256 : 49'152;
  const auto side = [&](i64 depth, std::uint64_t seed) {
    return std::pair(random_normal<T, D>({rows, depth}, seed),
                     random_normal<T, D>({vocabulary, depth}, seed + 1, 0,
                                         3 / std::sqrt(static_cast<float>(depth))));
  };
  const auto student = side(Gpu<D> ? 4096 : 576, 1), teacher = side(Gpu<D> ? 8192 : 960, 3);
  const auto labels = zeros<i64, D>({rows});
  const auto loss = empty<float, D>({});
  const auto d_hidden = empty<T, D>(student.first.shape());
  const auto d_head = trained ? empty<float, D>(student.second.shape()) : tensor<float, D>();
  loss_buffers<T, D> buffers{.loss = loss, .d_input = d_hidden};
  if (trained) buffers.d_weight = d_head;

  // The floor is the same GEMMs, unchunked, into memory that is there.
  const auto raw = [](const auto& x) { return access::of(x).value; };
  const auto d_z = raw(random_normal<T, D>({rows, vocabulary}, 5, 0, 1e-4F)),
             z = allocate_like(d_z);
  std::vector<benchmark::candidate> candidates{
      {"floor: the GEMMs", [&] {
         multiply_into(z, raw(teacher.first), transposed(raw(teacher.second)));
         multiply_into(z, raw(student.first), transposed(raw(student.second)));
         multiply_into(raw(d_hidden), d_z, raw(student.second));
         if (trained) multiply_into(raw(d_head), transposed(d_z), raw(student.first));
       }}};
  for (const float beta : {0.0F, 0.5F, 1.0F}) {
    candidates.push_back({detail::text("berth, beta ", beta), [&, beta] {
                            linear_divergence_into(student.first, student.second, teacher.first,
                                                   teacher.second, labels, buffers, {.beta = beta});
                          }});
  }
  benchmark::print(detail::text(rows, " tokens, ", dtype_of<T>, trained ? ", trained" : ", frozen",
                                " head, on ", device_name<D>()),
                   benchmark::take_turns<D>(candidates, rounds));
}

}  // namespace

int main(int argc, char** argv) try {
  std::string device = gpu_count() > 0 ? "cuda:0" : "cpu:0";
  int tokens = 1024, rounds = 7;
  const bool valid = benchmark::read_flags(
      argc, argv, {{"--device", &device}, {"--tokens", &tokens}, {"--rounds", &rounds}});
  detail::require(valid && tokens > 0 && rounds > 0,
                  "usage: divergence [--device cpu:0|cuda:0] [--tokens N] [--rounds N]");
  with_devices<1>(device, [&]<Device D>(D /*tag*/) {
    for (const bool trained : {true, false}) {
      if constexpr (Cpu<D>) measure<float, D>(tokens, rounds, trained);
      measure<bf16, D>(tokens, rounds, trained);
    }
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "divergence: %s\n", error.what());
  return 1;
}
