// Dequantizing each format to bf16, against writing the output alone, and multiplying few rows by
// it.
//   dequantize [DEVICE [SHRINK]]      SHRINK divides the sizes, to try the program out
#include <berth/base/detail/text.hpp>
#include <berth/nn/decoding.hpp>
#include <berth/nn/linear.hpp>
#include <berth/tensor/create.hpp>

#include "random_codes.hpp"
#include "timing.hpp"

using namespace berth;

namespace {

/// Each format with the types and the group sizes of its usual checkpoints.
std::vector<std::pair<const char*, detail::quant_layout>> layouts(const shape& extents) {
  using benchmark::affine_layout;
  using enum quant_format;
  return {{"nf4, double-quantized", detail::fresh_layout(nf4_double, extents)},
          {"nf4", detail::fresh_layout(nf4, extents)},
          {"int8", detail::fresh_layout(int8, extents)},
          {"fp8", detail::fresh_layout(fp8, extents)},
          {"int4, groups of 128", affine_layout(extents, dtype::bf16, 4, 128, false)},
          {"int4, groups of 32", affine_layout(extents, dtype::bf16, 4, 32, false)},
          {"int8, packed", affine_layout(extents, dtype::bf16, 8, detail::unbounded, false)},
          {"awq, gptq", affine_layout(extents, dtype::f16, 4, 128, true)},
          {"gptq, act-order", affine_layout(extents, dtype::f16, 4, 128, true, true)},
          {"gptq, act-order, groups of 32", affine_layout(extents, dtype::f16, 4, 32, true, true)},
          {"nvfp4", detail::fp4_layout(nvfp4, extents, dtype::bf16)},
          {"mxfp4", detail::fp4_layout(mxfp4, extents, dtype::bf16)}};
}

template <Device D>
void run(int shrink) {
  // On a GPU, eight of Llama-3.1-8B's largest matrices, which do not fit in its cache.
  const shape extents{(Gpu<D> ? 14336 : 4096) / shrink, 4096 / shrink};
  const std::size_t matrices = Gpu<D> ? 8 : 2;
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
  tensor<bf16, D> x;
  std::vector<benchmark::candidate> few_rows,
      whole{writing("writing the output", [&](std::size_t) { return zeros<bf16, D>(extents); })};
  for (const auto& [name, layout] : layouts(extents)) {
    std::vector<linear<bf16, D>> layers(matrices);
    for (auto& each : layers) each.weight = transfer<D>(benchmark::random_codes(layout, 1));
    whole.push_back(writing(
        name, [layers](std::size_t i) { return dequantize<bf16>(layers[i].weight.packed()); }));
    few_rows.push_back(writing(name, [layers, &x](std::size_t i) { return layers[i](x); }));
  }
  benchmark::print(detail::text(matrices, " x ", extents, " to bf16 on ", device_name<D>()),
                   benchmark::take_turns<D>(whole, 21));
  const decoding scope;
  for (const std::int64_t rows : {1, 4}) {
    x = random_normal<bf16, D>({rows, extents[1]}, 1);
    benchmark::print(detail::text(x.shape(), " times each"),
                     benchmark::take_turns<D>(few_rows, 21));
  }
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
