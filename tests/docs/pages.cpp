// The snippets of the reference pages that name GPUs or need a job. They are compiled and not run:
// the suites of their own folders test what they do.
#include <berth/berth.hpp>
#include <berth/models/costs.hpp>
#include <berth/models/families.hpp>

#include <iostream>
#include <simulator/simulator.hpp>

#include "support/test.hpp"

using namespace berth;

using half = tensor<bf16, gpu<1>>;
using single = tensor<float, gpu<1>>;
using integers = tensor<std::int64_t, gpu<1>>;

inline void losses(half logits, const half& hidden, const half& head, const integers& labels) {
  auto a = cross_entropy(std::move(logits), labels);   // [..., V] against [...]
  auto b = linear_cross_entropy(hidden, head, labels,  // [..., H] and [V, H]
                                {.shift = true, .softcap = 30});
  auto p = token_log_probs(hidden, head, labels, {.shift = true});
  backward(b);
}

inline void losses_without_a_graph(const half& hidden, const half& head, const integers& labels,
                                   const single& loss, const half& d_hidden, const single& d_head,
                                   const integers& tokens) {
  linear_cross_entropy_into(
      hidden, head, labels,
      {.loss = loss, .d_input = d_hidden, .d_weight = d_head, .accumulate = true},
      {.n_items = tokens});
}

inline void quantization(const half& x) {
  const checkpoint model("Llama-3.1-8B", {.quantize = quant_format::nf4});
  weight<bf16, gpu<1>> up = model.load_weight<bf16, gpu<1>>("model.layers.20.mlp.up_proj.weight");
  auto y = matmul_transposed(x, up);  // compiles only if x is on gpu<1>
}

inline void collectives(const tensor<std::int64_t, gpu<0>>& own_tokens,
                        const tensor<float, gpu<0>>& loss,
                        const tensor<std::int64_t, gpu<0>>& own_seed) {
  communicator<gpu<0>> ranks;                  // the first one for a tag connects, and waits
  auto tokens = ranks.all_reduce(own_tokens);  // tensor<std::int64_t, gpu<0>>, exact
  auto worst = ranks.all_reduce(loss, collective_op::max);
  auto every = ranks.all_gather(loss);  // a new first axis of ranks.size()
  auto seed = ranks.broadcast(own_seed, 0);
  ranks.barrier();  // the only one that waits on the host
}

inline void gradients(const linear<float, gpu<1>>& model, const single& loss, adamw& optimizer) {
  gradient_reducer reducer(parameters(model));
  // Each step, with every loss divided by the token count over all ranks:
  reducer.overlap([&] { backward(loss); });  // the step's last backward pass
  reducer.finish();                          // the gradients are now sums over the ranks
  optimizer.step();
}

inline void simulated() {
  bind_devices("cuda:1");
  const auto x = ones<float, gpu<0>>({4});
  CHECK(simulator::gpus_with_context() == std::vector{1});
}

inline void planning(const decoder_weights<any_family>& weights) {
  decoder_options options{.lora = lora_options{}};
  const decoder_workload work{
      .type = dtype::bf16, .kind = device_kind::gpu, .micro_batches = 8, .tokens = 2048};
  const split_plan plan =
      plan_split(decoder_costs(weights, options, work), plan_devices<gpu<0>, gpu<1>>());
  std::cout << to_string(plan);
  options.blocks = plan.blocks();  // throws out_of_memory, with the shortfall, unless plan.fits()
  const decoder<any_family, bf16, gpu<0>, gpu<1>> model(weights, options);
}

inline void models(const std::filesystem::path& folder) {
  const decoder_weights<any_family> weights = checkpoint(folder, {.quantize = quant_format::nf4});
  const decoder<any_family, bf16, gpu<0>, gpu<1>> model(weights, {.lora = lora_options{}});
  const auto steps = model.make_pipeline();
  const auto scorer =
      model.make_pipeline([](const auto& hidden, const auto& head, const auto& batch) {
        return token_log_probs(hidden, head, batch.targets);
      });
}

template <class D>
struct sample {
  BOOST_HANA_DEFINE_STRUCT(sample, (tensor<float, D>, x), (tensor<std::int32_t, D>, labels));
};

inline void own_stages(const linear<float, gpu<0>>& lower, const linear<float, gpu<1>>& upper,
                       const std::vector<sample<gpu<0>>>& micro_batches, int rows_in_the_step) {
  const auto first = [&](const sample<gpu<0>>& batch) {
    return transfer<gpu<1>>(relu(lower(batch.x)));
  };
  const auto second = [&](const tensor<float, gpu<1>>& x, const sample<gpu<1>>& batch) {
    return cross_entropy(upper(x), batch.labels, {.n_items = rows_in_the_step});
  };
  const auto model = make_pipeline<sample<gpu<0>>>(boost::hana::make_tuple(first, second));
  const auto loss = model.train(micro_batches);  // adds to the gradients; does not wait
}
