// Trains a transformer's block and its tied head, with every matrix sharded over two devices.
// docs/distributed.md explains.
#include <berth/berth.hpp>

#include <iostream>

using namespace berth;

constexpr std::int64_t vocabulary = 61, model_size = 64, inner = 128, head_size = 16, tokens = 96;

template <class A, class B>
struct model {
  using copies = replicated<float, A, B>;
  using columns = column_parallel_linear<float, A, B>;
  using rows = row_parallel_linear<float, A, B>;
  BOOST_HANA_DEFINE_STRUCT(model, (vocab_parallel_embedding<float, A, B>, table), (copies, gain),
                           (columns, q), (columns, k), (columns, v), (rows, o), (columns, gate),
                           (columns, up), (rows, down));

  copies normed(const copies& x) const {
    return on_each([](const auto& own, const auto& w) { return rms_normalize(own, w, 1e-5F); }, x,
                   gain);
  }

  partial<float, A, B> loss(const replicated<std::int64_t, A, B>& ids) const {
    // Each device attends with its own heads.
    const auto attend = [](const auto&... qkv) {
      return reshape(causal_attention(reshape(qkv, {tokens, -1, head_size})..., {tokens}),
                     {tokens, -1});
    };
    const auto gated = [](const auto& a, const auto& b) { return swiglu(a, b); };
    copies x = replicate(table(ids)), y = normed(x);
    x += replicate(o(on_each(attend, q(y), k(y), v(y))));  // does not compile without `replicate`
    y = normed(x);
    x += replicate(down(on_each(gated, gate(y), up(y))));
    return linear_cross_entropy(normed(x), table.weight, ids, {.shift = true});
  }
};

template <Device A, Device B>
void train() {
  std::uint64_t seed = 0;
  const auto matrix = [&](std::int64_t out, std::int64_t in, int axis) {
    return trainable(shard<A, B>(random_normal<float, A>({out, in}, ++seed, 0, 0.05F), axis));
  };
  const model<A, B> net{{matrix(vocabulary, model_size, 0), {}},
                        trainable(replicate<A, B>(ones<float, A>({model_size}))),
                        {matrix(model_size, model_size, 0), {}},
                        {matrix(model_size, model_size, 0), {}},
                        {matrix(model_size, model_size, 0), {}},
                        {matrix(model_size, model_size, 1), {}},
                        {matrix(inner, model_size, 0), {}},
                        {matrix(inner, model_size, 0), {}},
                        {matrix(model_size, inner, 1), {}}};
  adamw optimizer(parameters(net), {.learning_rate = 3e-3});

  for (std::int64_t step = 1; step <= 100; ++step) {
    // The task: each token is 7 more than the one before it.
    std::vector<std::int64_t> ids{step % vocabulary};
    while (ids.size() < tokens) ids.push_back((ids.back() + 7) % vocabulary);

    const auto loss = sum_on<A>(net.loss(replicate<A, B>(from_vector<std::int64_t, A>(ids))));
    backward(loss);
    clip_grad_norm<A>(optimizer.parameters(), 1);
    optimizer.step();
    optimizer.zero_grad();
    if (step == 1 || step % 25 == 0)
      std::cout << "step " << step << ": loss " << to_scalar(loss) << '\n';
  }
}

int main() try {
  if (gpu_count() == 0) {
    train<cpu<0>, cpu<1>>();
  } else {
    bind_devices(gpu_count() > 1 ? "cuda:0,cuda:1" : "cuda:0,cuda:0");
    train<gpu<0>, gpu<1>>();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
