// Dequantizing to bf16, against writing the output alone.
//   dequantize [DEVICE [SHRINK]]      SHRINK divides the sizes, to try the program out
#include <berth/base/detail/text.hpp>
#include <berth/quant/quantized.hpp>
#include <berth/tensor/create.hpp>

#include "timing.hpp"

using namespace berth;

namespace {

template <Device D>
void run(int shrink) {
  // On a GPU, eight of Llama-3.1-8B's largest matrices, which do not fit in its cache.
  const shape extents{(Gpu<D> ? 14336 : 4096) / shrink, 4096 / shrink};
  const std::size_t matrices = Gpu<D> ? 8 : 2;
  const auto plain = random_normal<bf16, D>(extents, 1);
  std::vector<tensor<bf16, D>> outputs(matrices);
  const auto writing = [&](const char* name,
                           const std::function<tensor<bf16, D>(std::size_t)>& make) {
    return benchmark::candidate{name,
                                [&outputs, make] {
                                  for (std::size_t i = 0; i < outputs.size(); ++i)
                                    outputs[i] = make(i);
                                },
                                [&] { std::ranges::fill(outputs, tensor<bf16, D>()); }};
  };
  const auto dequantizing = [&](const char* name, quant_format format) {
    std::vector<quantized<D>> weights(matrices);
    for (auto& q : weights) q = quantize(plain, format);
    return writing(name, [weights](std::size_t i) { return dequantize<bf16>(weights[i]); });
  };
  benchmark::print(
      detail::text(matrices, " x ", extents, " to bf16 on ", device_name<D>()),
      benchmark::take_turns<D>(
          {writing("writing the output", [&](std::size_t) { return zeros<bf16, D>(extents); }),
           dequantizing("nf4, double-quantized", quant_format::nf4_double),
           dequantizing("nf4", quant_format::nf4), dequantizing("int8", quant_format::int8),
           dequantizing("fp8", quant_format::fp8)}));
}

}  // namespace

int main(int argc, char** argv) try {
  const int shrink = argc > 2 ? detail::natural_number(argv[2]) : 1;
  detail::require(argc <= 3 && shrink > 0 && shrink <= 64 && 64 % shrink == 0,
                  "usage: dequantize [DEVICE [SHRINK]], where SHRINK divides 64");
  const char* device = argc > 1 ? argv[1] : gpu_count() > 0 ? "cuda:0" : "cpu:0";
  with_devices<1>(device, [&]<Device D>(D /*tag*/) { run<D>(shrink); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "dequantize: %s\n", error.what());
  return 1;
}
