// The snippet of docs/vision.md. It is compiled and not run: tests/models tests what it does.
#include <berth/berth.hpp>
#include <berth/io/png.hpp>
#include <berth/models/families/qwen2_5_vl.hpp>

using namespace berth;

inline tensor<float, gpu<0>> seeing(const std::filesystem::path& folder) {
  const decoder_weights<qwen2_5_vl> weights = checkpoint(folder, {.quantize = quant_format::nf4});
  const token_dataset data("rows.jsonl",
                           {.images = weights.config().images, .image_files = &png_files});
  const decoder<qwen2_5_vl, f16, gpu<0>, gpu<1>> model(weights, {.lora = lora_options{}});
  const std::vector rows{data[0], data[1]};
  const auto loss = model.make_pipeline().train({pack_rows<gpu<0>>(rows)});
  return loss;
}
