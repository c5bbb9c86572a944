// berth's side of test_operations.py: runs one case on tensors from a file.
//   operations CASE GIVEN RESULTS
// GIVEN has the operands "0", "1", ... and the result's gradient "upstream". RESULTS gets "y", and
// each operand's gradient under its name. All are float32, so a case casts its indices.
#include <berth/berth.hpp>

#include <cstdio>
#include <map>

using namespace berth;

namespace {

using floats = tensor<float, cpu<0>>;
using in = const std::vector<floats>&;

auto whole(const floats& x) { return cast<std::int64_t>(x); }

/// The values, and beside them the indices.
floats both(const ranking<float, cpu<0>>& sorted) {
  return stack(sorted.values, cast<float>(sorted.indices));
}

std::map<std::string, floats (*)(in)> cases() {
  return {
      {"sort", [](in x) { return both(sort(x[0])); }},
      {"sort with ties", [](in x) { return both(sort(x[0], 0, sort_order::descending)); }},
      {"topk", [](in x) { return both(topk(x[0], 50)); }},
      {"topk smallest", [](in x) { return both(topk(x[0], 3, 1, sort_order::ascending)); }},
      {"gather", [](in x) { return gather(x[0], 1, whole(x[1])); }},
      {"index_select", [](in x) { return index_select(x[0], 1, whole(x[1])); }},
      {"index_add", [](in x) { return index_add(x[0], 0, whole(x[1]), x[2]); }},
      {"one_hot", [](in x) { return cast<float>(one_hot(whole(x[0]), 70)); }},
      {"cumsum", [](in x) { return cumsum(x[0]); }},
      {"cumsum across", [](in x) { return cumsum(x[0], 1); }},
      {"permute", [](in x) { return permute(x[0], {2, 0, -1, 1}); }},
      {"squeeze", [](in x) { return squeeze(x[0], -2); }},
      {"squeeze all", [](in x) { return squeeze(x[0]); }},
      {"unsqueeze", [](in x) { return unsqueeze(x[0], -2); }},
      {"split", [](in x) { return stack(split(x[0], 1, 3)); }},
      {"split by sizes", [](in x) { return split(x[0], -1, {2, 4, 1})[1]; }},
      {"stack", [](in x) { return stack(x, -2); }},
      {"pad", [](in x) { return pad(x[0], 1, 2, 3, -1.5F); }},
      {"sin", [](in x) { return sin(x[0]); }},
      {"cos", [](in x) { return cos(x[0]); }},
      {"rsqrt", [](in x) { return rsqrt(x[0]); }},
      {"gelu_tanh", [](in x) { return gelu_tanh(x[0]); }},
      {"logsumexp", [](in x) { return logsumexp(x[0], {0, 2}); }},
      {"logsumexp of rows", [](in x) { return logsumexp(x[0], -1); }},
      {"variance", [](in x) { return variance(x[0], {0, 2}, keep_axis); }},
      {"variance uncorrected", [](in x) { return variance(x[0], -1, {.correction = 0}); }},
      {"sum", [](in x) { return sum(x[0], {0, 2}); }},
      {"mean", [](in x) { return mean(x[0], {-1, 1}, keep_axis); }},
      {"amax", [](in x) { return amax(x[0], {0, 2}); }},
      {"amin", [](in x) { return amin(x[0], {0, 1}); }},
      {"layer_norm", [](in x) { return layer_normalize(x[0], x[1], x[2]); }},
      {"attention", [](in x) { return scaled_dot_product_attention(x[0], x[1], x[2]); }},
      {"attention after a cache",
       [](in x) {
         return scaled_dot_product_attention(x[0], x[1], x[2],
                                             {.causal = true, .window = 40, .scale = 0.125F});
       }},
      {"attention with a softcap",
       [](in x) {
         return scaled_dot_product_attention(x[0], x[1], x[2], {.causal = true, .softcap = 2});
       }},
  };
}

}  // namespace

int main(int argc, char** argv) try {
  detail::require(argc == 4 && cases().contains(argv[1]), "usage: operations CASE GIVEN RESULTS");
  const safetensors_file given(argv[2]);
  std::vector<floats> x;
  while (given.contains(std::to_string(x.size())))
    x.push_back(trainable(given.load<float, cpu<0>>(std::to_string(x.size()))));
  const floats y = cases().at(argv[1])(x);
  if (y.requires_grad()) backward(y, given.load<float, cpu<0>>("upstream"));

  safetensors_writer results;
  results.add("y", y);
  for (std::size_t i = 0; i < x.size(); ++i) results.add(std::to_string(i), x[i].grad());
  results.save(argv[3]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "operations: %s\n", error.what());
  return 1;
}
