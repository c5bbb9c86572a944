// Experts on simulated GPUs. Each case runs in a process of its own.
#include <berth/berth.hpp>
#include <berth/models/families/qwen3_moe.hpp>

#include <parallel/llama_run.hpp>
#include <simulator/simulator.hpp>

using namespace berth;
using namespace testing;

namespace {

decoder_weights<qwen3_moe> sparse_weights(int count, int blocks,
                                          std::optional<quant_format> format) {
  return {llama_json(2, {{"model_type", "qwen3_moe"},
                         {"num_hidden_layers", blocks},
                         {"num_experts", count},
                         {"num_experts_per_tok", 2},
                         {"moe_intermediate_size", 16}}),
          1, format};
}

/// The loss and the gradient's norm.
template <class T, class D>
std::vector<double> step_of(const decoder_weights<qwen3_moe>& weights) {
  const decoder<qwen3_moe, T, D> model(weights, {.full = true});
  const auto loss = model.make_pipeline().train(made_up_batches<D>({{20, 9}}));
  return {to_scalar(loss), to_scalar(clip_grad_norm<D>(model.parameters(), 1))};
}

}  // namespace

TEST_CASE("experts over 8 GPUs make no wrong-GPU call or wait and no more calls for more experts") {
  simulator::run_kernels(false);
  for (const quant_format format : {quant_format::nf4, quant_format::fp8}) {
    std::vector<long> products;
    for (const int count : {4, 128}) {
      const decoder<qwen3_moe, bf16, gpu<0>, gpu<1>, gpu<2>, gpu<3>, gpu<4>, gpu<5>, gpu<6>, gpu<7>>
          model(sparse_weights(count, 8, format), {.lora = lora_options{}, .recompute = true});
      const llama_run<gpu<0>> run{model.make_pipeline(), model.parameters()};
      adamw optimizer(run.parameters);
      to_scalar(run.step(optimizer, {{9}}));  // the first tests the links, which waits
      const router_watch routers(0.01F);
      const long waits = simulator::host_waits(), before = simulator::blas_gemms().bf16;
      const auto loss = run.step(optimizer, {{60, 9}, {30}, {7}});
      CHECK(simulator::host_waits() == waits);
      products.push_back(simulator::blas_gemms().bf16 - before);
      to_scalar(loss);
    }
    CHECK(products[0] == products[1]);
  }
  CHECK(simulator::take_violations().empty());
  CHECK(simulator::gpus_with_context().size() == 8);
}

TEST_CASE("experts take an odd number of blocks") {
  for (const int count : {2, 3}) {  // one of the two batches is odd
    const auto weights = sparse_weights(count, 1, {});
    CHECK(relative_error(step_of<float, gpu<0>>(weights), step_of<float, cpu<0>>(weights)) < 1e-5);
  }
}

TEST_CASE("experts on sm_75 take f16 and bf16 also where cuBLAS has no bf16") {
  simulator::present_gpus("75");
  simulator::refuse_bf16();
  const auto weights = sparse_weights(4, 1, {});
  const auto want = step_of<float, cpu<0>>(weights);
  for (const auto& got : {step_of<bf16, gpu<0>>(weights), step_of<f16, gpu<0>>(weights)}) {
    CHECK(got[0] == doctest::Approx(want[0]).epsilon(2e-3));
    CHECK(got[1] == doctest::Approx(want[1]).epsilon(2e-2));
  }
}
