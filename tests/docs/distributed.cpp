// The snippets of docs/distributed.md. They are compiled and not run: tests/spread tests what they
// do.
#include <berth/berth.hpp>

using namespace berth;

inline void spreading(const tensor<bf16, gpu<0>>& weight, const tensor<bf16, gpu<0>>& hidden,
                      const tensor<std::int64_t, gpu<0>>& labels) {
  sharded<bf16, gpu<0>, gpu<1>> head = shard<gpu<0>, gpu<1>>(weight, 0);  // cut along axis 0
  replicated<bf16, gpu<0>, gpu<1>> x = replicate<gpu<0>, gpu<1>>(hidden);
  partial<float, gpu<0>, gpu<1>> parts =
      linear_cross_entropy(x, head, replicate<gpu<0>, gpu<1>>(labels));
  tensor<float, gpu<0>> loss = sum_on<gpu<0>>(parts);
}

inline void over_ranks(const tensor<bf16, gpu<0>>& hidden, const tensor<bf16, gpu<0>>& own_head,
                       const tensor<std::int64_t, gpu<0>>& labels,
                       const tensor<float, gpu<0>>& loss, const tensor<bf16, gpu<0>>& d_hidden,
                       const tensor<float, gpu<0>>& d_own_head) {
  const vocabulary_shards<gpu<0>> split{communicator<gpu<0>>()};
  backward(linear_cross_entropy(split, hidden, own_head, labels, {.shift = true}));
  linear_cross_entropy_into(split, hidden, own_head, labels,
                            {.loss = loss, .d_input = d_hidden, .d_weight = d_own_head});
}

inline auto fused(const column_parallel_linear<bf16, gpu<0>, gpu<1>>& gate_up,
                  const row_parallel_linear<bf16, gpu<0>, gpu<1>>& down,
                  const replicated<bf16, gpu<0>, gpu<1>>& x) {
  const auto halves = split(gate_up(x), -1, 2);  // gate_up is a column_parallel_linear
  const auto gated = [](const auto& gate, const auto& up) { return swiglu(gate, up); };
  const auto y = down(on_each(gated, halves[0], halves[1]));
  return y.shape();
}
