// Single operations in float32, at the sizes of language models. operation_peers.py times PyTorch
// beside them.
//   operations [--device cuda:0] [--rounds 9] [--only WORDS] [--json] [--list]
#include <berth/berth.hpp>

#include <nlohmann/json.hpp>

#include "flags.hpp"
#include "timing.hpp"

using namespace berth;
using std::int64_t;

namespace {

struct settings {
  std::string device = gpu_count() > 0 ? "cuda:0" : "cpu:0";
  std::string only;
  int rounds = 9;
  bool json = false;
  bool list = false;
};

template <class D>
struct operands {
  std::vector<tensor<float, D>> x;
  tensor<int64_t, D> index;
};

template <class D>
struct operation {
  std::string name;            ///< operation_peers.py has PyTorch's side under the same
  std::vector<shape> extents;  ///< of each of `x`, which are normally distributed
  /// If the result has a gradient, the backward pass is timed too.
  std::function<tensor<float, D>(const operands<D>&)> run;
  shape index{};
  int64_t bound = 1;  ///< `index` is uniform below this
};

/// Stands in for a result that is not floating-point.
template <class D>
tensor<float, D> no_gradient(const tensor<int64_t, D>& /*result*/) {
  return {};
}

/// A step of SGD with momentum. The first call gives the operands their gradients, which stay.
template <class D>
auto sgd_step() {
  return [optimizer = std::shared_ptr<sgd>()](const operands<D>& a) mutable {
    if (!optimizer) {
      for (const auto& leaf : a.x) backward(leaf, clone(detach(leaf)));
      optimizer = std::make_shared<sgd>(parameters(a.x), sgd_options{.momentum = 0.9});
    }
    optimizer->step();
    return tensor<float, D>();
  };
}

template <class D>
std::vector<operation<D>> operations() {
  using in = const operands<D>&;
  const shape hidden{4096, 768};   // GPT-2's, for 4 x 1024 tokens
  const shape wide{4096, 3072};    // inside its MLP
  const shape logits{32, 151936};  // Qwen's vocabulary
  const shape scores{16384, 64};   // a router's, for 64 experts
  const shape routed{16384, 768};  // 4096 tokens, each at 4 experts
  const shape angles{8192, 128};   // rotary positions
  const shape heads{4, 1024, 12, 64};
  return {
      {"layer_norm",
       {hidden, {768}, {768}},
       [](in a) { return layer_normalize(a.x[0], a.x[1], a.x[2]); }},
      {"gelu_tanh", {wide}, [](in a) { return gelu_tanh(a.x[0]); }},
      {"sin", {angles}, [](in a) { return sin(a.x[0]); }},
      {"cos", {angles}, [](in a) { return cos(a.x[0]); }},
      {"rsqrt", {hidden}, [](in a) { return rsqrt(a.x[0]); }},
      {"topk, 50 of a vocabulary", {logits}, [](in a) { return topk(a.x[0], 50).values; }},
      {"topk, 8 of 64 experts", {scores}, [](in a) { return topk(a.x[0], 8).values; }},
      {"sort, a vocabulary", {{8, 151936}}, [](in a) { return sort(a.x[0]).values; }},
      {"sort, 64 experts", {scores}, [](in a) { return sort(a.x[0]).values; }},
      {"sort, tokens by expert",
       {},
       [](in a) { return no_gradient(sort(a.index).indices); },
       {65536},
       64},
      {"cumsum, a vocabulary", {logits}, [](in a) { return cumsum(a.x[0]); }},
      {"cumsum, over tokens", {scores}, [](in a) { return cumsum(a.x[0], 0); }},
      {"gather, a vocabulary",
       {logits},
       [](in a) { return gather(a.x[0], 1, a.index); },
       logits,
       151936},
      {"gather, 8 of 64 experts",
       {scores},
       [](in a) { return gather(a.x[0], 1, a.index); },
       {16384, 8},
       64},
      {"index_select",
       {hidden},
       [](in a) { return index_select(a.x[0], 0, a.index); },
       {16384},
       4096},
      {"index_add",
       {hidden, routed},
       [](in a) { return index_add(a.x[0], 0, a.index, a.x[1]); },
       {16384},
       4096},
      {"one_hot", {}, [](in a) { return no_gradient(one_hot(a.index, 64)); }, {16384, 8}, 64},
      {"logsumexp, a vocabulary", {logits}, [](in a) { return logsumexp(a.x[0], -1); }},
      {"logsumexp, 64 experts", {scores}, [](in a) { return logsumexp(a.x[0], -1); }},
      {"variance", {hidden}, [](in a) { return variance(a.x[0], -1); }},
      {"sum, two axes", {heads}, [](in a) { return sum(a.x[0], {1, 3}); }},
      {"pad", {hidden}, [](in a) { return pad(a.x[0], 1, 3, 5); }},
      {"stack", {hidden, hidden}, [](in a) { return stack(a.x[0], a.x[1]); }},
      {"attention, causal",
       {heads, heads, heads},
       [](in a) { return scaled_dot_product_attention(a.x[0], a.x[1], a.x[2], {.causal = true}); }},
      {"attention, a window of 128",
       {heads, heads, heads},
       [](in a) {
         return scaled_dot_product_attention(a.x[0], a.x[1], a.x[2],
                                             {.causal = true, .window = 128});
       }},
      {"sgd with momentum, 8 weights", std::vector(8, shape{3072, 768}), sgd_step<D>()},
  };
}

template <class D>
void measure(const operation<D>& op, const settings& given) {
  operands<D> a;
  for (const shape& extents : op.extents)
    a.x.push_back(trainable(random_normal<float, D>(extents, a.x.size())));
  const auto uniform = random_uniform<float, D>(op.index, 9, 0, static_cast<float>(op.bound));
  a.index = minimum(cast<int64_t>(uniform), op.bound - 1);

  std::vector<benchmark::candidate> passes{{"forward", [&] {
                                              const no_grad off;
                                              op.run(a);
                                            }}};
  if (const auto y = op.run(a); y.requires_grad()) {
    passes.push_back(
        {"with backward",
         [&, upstream = random_normal<float, D>(y.shape(), 8)] { backward(op.run(a), upstream); },
         [&] {
           for (const auto& leaf : a.x) leaf.zero_grad();
         }});
  }
  const auto timings = benchmark::take_turns<D>(passes, given.rounds);
  if (!given.json) return benchmark::print(op.name, timings);
  const auto listed = [](const shape& x) { return std::vector<int64_t>(x.begin(), x.end()); };
  nlohmann::json line{{"name", op.name}, {"index", listed(op.index)}, {"bound", op.bound}};
  line["x"] = nlohmann::json::array();
  for (const shape& extents : op.extents) line["x"].push_back(listed(extents));
  for (const benchmark::timing& pass : timings) line["ms"].push_back(1e3 * pass.seconds);
  std::puts(line.dump().c_str());
}

template <class D>
void run(const settings& given) {
  bool any = false;
  for (const operation<D>& op : operations<D>()) {
    if (op.name.find(given.only) == std::string::npos) continue;
    any = true;
    if (given.list)
      std::puts(op.name.c_str());
    else
      measure(op, given);
  }
  detail::require(any, "no case has '", given.only, "' in its name; --list shows them");
}

}  // namespace

int main(int argc, char** argv) try {
  settings given;
  detail::require(benchmark::read_flags(argc, argv,
                                        {{"--device", &given.device},
                                         {"--rounds", &given.rounds},
                                         {"--only", &given.only},
                                         {"--json", &given.json},
                                         {"--list", &given.list}}),
                  "usage: operations [--device D] [--rounds N] [--only WORDS] [--json] [--list]");
  with_devices<1>(given.device, [&]<Device D>(D /*tag*/) { run<D>(given); });
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "operations: %s\n", error.what());
  return 1;
}
