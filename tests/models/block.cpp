// A block's two fused nodes, against the same block written with one operation at a time.
#include <berth/nn/detail/final_gemm.hpp>
#include <berth/nn/detail/lora_padding.hpp>
#include <berth/nn/detail/weight_manager.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/nn/rope.hpp>
#include <berth/nn/sublayer.hpp>
#include <berth/ops/arithmetic.hpp>
#include <berth/ops/functions.hpp>
#include <berth/ops/matmul.hpp>
#include <berth/ops/reduce.hpp>
#include <berth/tensor/detail/watched_call.hpp>
#include <berth/tensor/host.hpp>

#include "support/gradient.hpp"

using namespace berth;
using namespace testing;

namespace {

struct variant {
  const char* name;
  std::int64_t rank = 3;
  float dropout = 0;
  unsigned adapted = 0x7F;  ///< a bit for each of q, k, v, o, gate, up and down
  unsigned quantized = 0;   ///< likewise
  unsigned biased = 0;      ///< likewise
  bool trained = false;     ///< the weights, biases and norms
  bool head_norms = false;
  bool joined = true;       ///< as a loaded model's weights are
  bool graph_only = false;  ///< as in a recomputed block's second call
  std::int64_t hidden = 16;
  bool like_gemma = false;  ///< output norms, an offset, tanh GELU, a window, a scale and a softcap
  bool like_phi = false;    ///< q, k and v are one layer, as are the gate and up
  std::int64_t width = 24;  ///< of the MLP
  float multiplier = 1;
  std::int64_t rotary_size = 16;
};

/// The same values in every type: they are rounded to bf16, and fit f16.
template <class T, class D>
class made_block {
 public:
  explicit made_block(const variant& v) : v_(v) {
    const std::int64_t hidden = v.hidden;
    const std::int64_t zeros = detail::width_padding(detail::device_for<D>(), v.width);
    x = leaf(values({9, hidden}, 1), true);
    const auto norm_if = [&](bool wanted, std::int64_t size) {
      return wanted ? norm(size) : rms_norm<T, D>{};
    };
    block = {{norm(hidden), layers(v.like_phi ? sizes{64} : sizes{32, 16, 16}, hidden),
              layers({hidden}, 32)[0], norm_if(v.head_norms, 16), norm_if(v.head_norms, 16),
              norm_if(v.like_gemma, hidden)},
             {norm(hidden),
              layers(v.like_phi ? sizes{48} : sizes{v.width, v.width}, hidden, {.outputs = zeros}),
              layers({hidden}, v.width, {.inputs = zeros})[0], norm_if(v.like_gemma, hidden)}};
    if (v.like_gemma) {
      block.attention.norm_offset = block.feed_forward.norm_offset = 1;
      block.attention.window = 3;
      block.attention.scale = 0.125F;
      block.attention.softcap = 1.5F;
      block.feed_forward.activation = gate_activation::gelu_tanh;
    }
    if (v.rotary_size != 16) {
      block.attention.head_size = 16;
      block.attention.rotary_size = v.rotary_size;
    }
    const auto positions = from_vector<std::int32_t, D>({0, 1, 2, 3, 4, 0, 0, 1, 2});
    context = {rotary_table(positions, random_uniform<float, D>({v.rotary_size / 2}, 1)),
               v.dropout > 0 ? arange<std::int64_t, D>(9) * 7 : tensor<std::int64_t, D>{},
               {5, 1, 3}};
  }

  /// The result, and the gradient of each leaf.
  std::vector<std::vector<double>> results(const tensor<T, D>& y) const {
    backward(y, cast<T>(cast<bf16>(random_normal<float, D>(y.shape(), 999))));
    std::vector<std::vector<double>> all{values_of(y)};
    for (const detail::variable& each : leaves_) all.push_back(values_of(gradient_of(each)));
    return all;
  }

  tensor<T, D> x;
  transformer_block<T, D> block;
  sequence_context<D> context;

 private:
  using sizes = std::vector<std::int64_t>;

  std::vector<linear<T, D>> layers(const sizes& outputs, std::int64_t in,
                                   detail::zero_padding zeros = {}) {
    std::vector<linear<T, D>> made;
    detail::layer_group group;
    for (const std::int64_t out : outputs)
      group.push_back(detail::access::of(made.emplace_back(layer(out, in))));
    if (v_.joined) join_weights(group, zeros);
    for (std::size_t i = 0; i < made.size(); ++i)
      made[i].weight = detail::access::typed<weight<T, D>>(group[i].weight);
    return made;
  }

  template <class U = T>
  tensor<U, D> values(const shape& extents, float spread) {
    return cast<U>(cast<bf16>(random_normal<float, D>(extents, ++seed_, 0, spread)));
  }

  template <class U>
  tensor<U, D> leaf(const tensor<U, D>& given, bool trained) {
    if (!trained) return given;
    const auto made = trainable(given);
    leaves_.push_back(detail::access::of(made));
    return made;
  }

  rms_norm<T, D> norm(std::int64_t size) {
    return {leaf(cast<T>(cast<bf16>(values<float>({size}, 0.2F) + (v_.like_gemma ? 0 : 1))),
                 v_.trained),
            1e-5F};
  }

  linear<T, D> layer(std::int64_t out, std::int64_t in) {
    const unsigned bit = 1U << layers_++;
    const auto plain = values({out, in}, 0.2F);
    linear<T, D> made;
    if ((v_.quantized & bit) != 0)
      made.weight = quantize(plain, bit % 3 == 1 ? quant_format::nf4 : quant_format::int8);
    else
      made.weight = leaf(plain, v_.trained);
    if ((v_.biased & bit) != 0) made.bias = leaf(values({out}, 0.2F), v_.trained);
    if ((v_.adapted & bit) == 0) return made;
    const float spread = 0.5F / std::sqrt(static_cast<float>(v_.rank));
    made.adapter = lora<D>{leaf(values<float>({v_.rank, in}, 0.2F), true),
                           leaf(values<float>({out, v_.rank}, spread), true),
                           0.25F * static_cast<float>(1 + layers_ % 3), v_.dropout, bit};
    return made;
  }

  variant v_;
  std::uint64_t seed_ = 0;
  unsigned layers_ = 0;
  std::vector<detail::variable> leaves_;
};

template <class D>
std::vector<std::vector<double>> step_by_step(const variant& v) {
  using floats = tensor<float, D>;
  const made_block<float, D> made(v);
  const auto& context = made.context;
  const auto apply = [&](const linear<float, D>& layer, const floats& x) {
    floats y = matmul_transposed(x, layer.weight);
    if (layer.bias.has_value()) y = y + layer.bias;
    if (!layer.adapter) return y;
    const detail::dropout_mask mask{v.dropout, layer.adapter->seed,
                                    detail::access::raw(context.dropout_keys).value};
    const auto dropped =
        detail::access::make<float, D>(dropout_variable(detail::access::of(x), mask));
    return y + layer.adapter->scale * matmul(matmul(dropped, transpose(layer.adapter->a)),
                                             transpose(layer.adapter->b));
  };
  const auto normed = [&](const rms_norm<float, D>& norm, const floats& x) {
    if (!norm.weight.has_value()) return x;
    return rms_normalize(x, norm.weight + (v.like_gemma ? 1 : 0), norm.epsilon);
  };
  const auto side_by_side = [&](const auto& half, const floats& x) {
    std::vector<floats> parts;
    parts.reserve(half.inputs.size());
    for (const auto& layer : half.inputs) parts.push_back(apply(layer, normed(half.norm, x)));
    return concatenate(parts, 1);
  };
  const auto& [first, second] = made.block;
  const floats heads = reshape(side_by_side(first, made.x), {9, 4, 16});
  const floats mixed = scaled_dot_product_attention(
      rope(normed(first.query_norm, slice(heads, 1, 0, 2)), context.rotary, v.rotary_size),
      rope(normed(first.key_norm, slice(heads, 1, 2, 3)), context.rotary, v.rotary_size),
      slice(heads, 1, 3, 4), {true, first.window, first.scale, first.softcap, context.lengths});
  const floats attended =
      made.x +
      v.multiplier * normed(first.output_norm, apply(first.output, reshape(mixed, {9, 32})));
  const floats wide = side_by_side(second, attended);
  const floats gate = slice(wide, 1, 0, v.width);
  const floats product =
      (v.like_gemma ? gelu_tanh(gate) : silu(gate)) * slice(wide, 1, v.width, 2 * v.width);
  return made.results(attended +
                      v.multiplier * normed(second.output_norm, apply(second.output, product)));
}

template <class T, class D>
tensor<T, D> graph_of(const made_block<T, D>& made) {
  const detail::final_gemm skipping(1);
  return made.block(made.x, made.context);
}

/// berth does not know this mixer, and so calls it between two nodes, as it does a user's.
template <class Mixer>
struct wrapped : Mixer {};

template <class Mixer>
using itself = Mixer;

template <class T, class D, template <class> class Form = itself>
std::vector<std::vector<double>> fused(const variant& v) {
  const made_block<T, D> made(v);
  const auto in_form = [&]<class Mixer>(const residual_sublayer<T, D, Mixer>& own) {
    return residual_sublayer<T, D, Form<Mixer>>{
        own.norm,        own.inputs,  Form<Mixer>{own.mixer}, own.output, own.output_norm,
        own.norm_offset, v.multiplier};
  };
  auto attention = in_form(made.block.attention.as_residual());
  attention.mixer.heads = 2;
  const auto feed_forward = in_form(made.block.feed_forward.as_residual());
  const auto run = [&](std::optional<int> skipped) {
    const auto attended = attention(made.x, made.context);
    const detail::final_gemm skipping(skipped);
    return feed_forward(attended, made.context);
  };
  const auto y = run({});
  auto all = made.results(v.graph_only ? run(1) : y);
  all[0] = values_of(y);
  return all;
}

/// Keeps on the host all the memory that a function reads.
class host_weights final : public detail::weight_manager {
 public:
  explicit host_weights(const std::function<detail::variable()>& forward) {
    for (const auto& [serial, read] : detail::call_watched(forward).memory) {
      const auto memory = read.memory.lock();
      std::vector<char> bytes(memory->bytes());
      memory->owner().download(bytes.data(), memory->for_reading(), bytes.size());
      memory->evict();
      held_.emplace_back(memory, std::move(bytes));
    }
  }

  void acquire(detail::pass_direction pass) override {
    calls += pass == detail::pass_direction::forward ? 'F' : 'B';
    for (const auto& each : held_) {
      each.first->owner().upload(each.first->restore(detail::stream_kind::compute),
                                 each.second.size(),
                                 [&](void* to, std::size_t offset, std::size_t count) {
                                   std::memcpy(to, each.second.data() + offset, count);
                                 });
    }
  }

  void release(detail::pass_direction pass) noexcept override {
    calls += pass == detail::pass_direction::forward ? 'f' : 'b';
    for (const auto& each : held_) each.first->evict();
  }

  std::string calls;

 private:
  std::vector<std::pair<std::shared_ptr<detail::storage>, std::vector<char>>> held_;
};

double worst_error(const std::vector<std::vector<double>>& got,
                   const std::vector<std::vector<double>>& want) {
  REQUIRE(got.size() == want.size());
  double worst = 0;
  for (std::size_t i = 0; i < want.size(); ++i)
    worst = std::max(worst, relative_error(got[i], want[i]));
  return worst;
}

}  // namespace

DEVICE_TEST("a fused block has the result and gradients of its operations one by one") {
  const std::vector<variant> variants{
      {.name = "adapters"},
      {.name = "weights apart", .joined = false},
      {.name = "frozen", .adapted = 0},
      {.name = "some adapters", .adapted = 0x25, .biased = 0x4B},
      {.name = "only the outer layers' adapters", .adapted = 0x48},
      {.name = "dropout", .dropout = 0.25F},
      {.name = "dropout at a high rank", .rank = 40, .dropout = 0.25F, .adapted = 0x53},
      {.name = "a rank too high for LoRA padding", .rank = 88, .adapted = 0x0F},
      {.name = "quantized", .quantized = 0x7F, .head_norms = true},
      {.name = "partly quantized", .quantized = 0x52},
      {.name = "all trained", .adapted = 0, .biased = 0x7F, .trained = true, .head_norms = true},
      {.name = "all trained, with dropout", .dropout = 0.25F, .trained = true},
      {.name = "recomputed", .graph_only = true},
      {.name = "recomputed, with dropout", .dropout = 0.25F, .quantized = 0x7F, .graph_only = true},
      {.name = "an odd width", .dropout = 0.25F, .quantized = 0x7F, .hidden = 13},
      {.name = "like Gemma", .head_norms = true, .like_gemma = true},
      {.name = "like Gemma, trained", .adapted = 0, .trained = true, .like_gemma = true},
      {.name = "like Gemma, recomputed", .dropout = 0.25F, .graph_only = true, .like_gemma = true},
      {.name = "like Phi", .like_phi = true},
      {.name = "like Phi, quantized", .dropout = 0.25F, .quantized = 0x7F, .like_phi = true},
      {.name = "padded on a GPU", .biased = 0x70, .width = 20},
      {.name = "padded, quantized", .dropout = 0.25F, .quantized = 0x7F, .width = 20},
      {.name = "padded, partly quantized", .adapted = 0, .quantized = 0x30, .width = 21},
      {.name = "an odd width, trained", .trained = true, .width = 20},
      {.name = "a multiplier", .biased = 0x7F, .multiplier = 0.25F},
      {.name = "a multiplier, recomputed",
       .quantized = 0x7F,
       .graph_only = true,
       .multiplier = 0.25F},
      {.name = "a multiplier and output norms", .like_gemma = true, .multiplier = 0.25F},
      {.name = "partial RoPE", .head_norms = true, .rotary_size = 12},
      {.name = "no RoPE", .rotary_size = 0}};
  for (const variant& v : variants) {
    INFO(std::string(v.name));
    const auto want = step_by_step<D>(v);
    CHECK(worst_error(fused<float, D>(v), want) < 3e-6);
    CHECK(worst_error(fused<float, D, wrapped>(v), want) < 3e-6);
    // A gradient passes through about a dozen roundings, of at most 2^-8 or 2^-11 each.
    CHECK(worst_error(fused<bf16, D>(v), want) < 6 * 0x1p-8);
    CHECK(worst_error(fused<bf16, D, wrapped>(v), want) < 6 * 0x1p-8);
    CHECK(worst_error(fused<f16, D>(v), want) < 6 * 0x1p-11);
  }
}

DEVICE_TEST("a gate of exactly 0 has its gradient, although up is not kept") {
  const variant v{.name = "", .adapted = 0, .trained = true};
  const auto gradient = [&](auto run) {
    made_block<float, D> made(v);
    made.block.feed_forward.inputs[0].weight = trainable(zeros<float, D>({24, 16}));
    backward(sum(run(made)));
    return values_of(made.block.feed_forward.inputs[0].weight.plain().grad());
  };
  const auto got = gradient([](const auto& made) { return made.block(made.x, made.context); });
  // Recomputing keeps `up` itself.
  const auto want = gradient([](const auto& made) { return graph_of(made); });
  CHECK(largest_error(want, std::vector<double>(want.size())) > 0.1);
  CHECK(relative_error(got, want) < 1e-6);
}

DEVICE_TEST("a backward pass uses the adapters of its own forward pass") {
  const variant v{.name = ""};
  const made_block<float, D> made(v);
  const auto y = made.block(made.x, made.context);
  // Another pass writes other values beside the joined weights.
  const detail::array& a = detail::access::of(made.block.feed_forward.inputs[0].adapter->a).value;
  map_into(a, detail::formula::multiply, a, 3.0F);
  made.block(made.x, made.context);
  CHECK(worst_error(made.results(y), step_by_step<D>(v)) < 3e-6);
}

DEVICE_TEST("a block leaves its input and a given gradient alone, and returns a dense gradient") {
  for (const unsigned quantized : {0U, 0x7FU}) {  // without LoRA padding and with it
    const made_block<float, D> made({.name = "", .quantized = quantized});
    const auto wide = random_normal<float, D>({9, 64}, 5);
    const auto before = std::pair(to_vector(made.x), to_vector(wide));
    const auto x = made.x * 1;
    const auto dx = backward(made.block(x, made.context), slice(wide, 1, 0, 16), until(x));
    CHECK(dx.is_contiguous());
    CHECK(std::pair(to_vector(x), to_vector(wide)) == before);
  }
}

DEVICE_TEST("a block runs on weights that are on its device only during its passes") {
  for (const variant& v : {variant{.name = "joined"},
                           {.name = "apart", .joined = false},
                           {.name = "quantized", .quantized = 0x7F},
                           {.name = "recomputed", .graph_only = true}}) {
    INFO(std::string(v.name));
    const made_block<float, D> made(v);
    const auto block = [&](const tensor<float, D>& x) { return made.block(x, made.context); };
    const auto manager = std::make_shared<host_weights>(
        [&] { return detail::access::take(block(zeros<float, D>(made.x.shape()))); });
    check_usage_error([&] { block(made.x); }, {"not acquired"});
    const auto y = [&] {
      detail::weight_lease lease(manager);
      return detail::access::make<float, D>(lease.keep_for_backward(
          detail::access::take(v.graph_only ? recompute(block, made.x) : block(made.x))));
    }();
    CHECK(manager->calls == "Ff");
    CHECK(worst_error(made.results(y), step_by_step<D>(v)) < 3e-6);
    CHECK(manager->calls == "FfBb");
  }
}

DEVICE_TEST("a block uses the layers that it has now, whatever they were joined with") {
  const auto changed = [](bool joined) {
    made_block<float, D> made({.name = "", .joined = joined});
    auto& [attention, feed_forward] = made.block;
    std::swap(attention.inputs[1], attention.inputs[2]);
    attention.output.adapter = make_lora<D>({16, 32}, 24, 1, 1);
    attention.output.adapter->b = trainable(random_normal<float, D>({16, 24}, 2));
    feed_forward.inputs[1].weight = random_normal<float, D>({24, 16}, 3);
    return made.results(made.block(made.x, made.context));
  };
  CHECK(worst_error(changed(true), changed(false)) < 3e-6);
}

DEVICE_TEST("a block is a model like any other") {
  const made_block<float, D> made({.name = "", .head_norms = true});
  const auto want = values_of(made.block(made.x, made.context));
  CHECK(parameters(made.block).size() == 14);
  const auto moved = transfer<Other>(made.block);
  const auto y = moved(transfer<Other>(made.x), transfer<Other>(made.context));
  CHECK(relative_error(values_of(y), want) < 1e-6);
}

TEST_CASE("a block whose layers do not fit each other is refused") {
  using on = cpu<0>;
  const auto refusal = [](const auto& change, const std::vector<std::string>& words) {
    made_block<float, on> made({.name = "", .adapted = 0});
    change(made);
    check_usage_error([&] { made.block(made.x, made.context); }, words);
  };
  const auto matrix = [](int out, int in) { return zeros<float, on>({out, in}); };
  refusal([&](auto& m) { m.block.feed_forward.inputs[1].weight = matrix(20, 16); },
          {"[24, 16]", "[20, 16]"});
  refusal([&](auto& m) { m.block.feed_forward.output.weight = matrix(16, 20); },
          {"[9, 24]", "[16, 20]"});
  refusal([&](auto& m) { m.block.feed_forward.output.weight = matrix(8, 24); },
          {"8 columns", "[9, 16]"});
  refusal([&](auto& m) { m.block.attention.inputs[1].weight = matrix(20, 16); }, {"20 outputs"});
  refusal([&](auto& m) { m.block.attention.inputs[2].weight = matrix(32, 16); }, {"[9, 2, 16]"});
  refusal([&](auto& m) { m.context.rotary = matrix(8, 16); }, {"rope", "[8, 16]"});
  refusal([&](auto& m) { m.context.lengths = {4}; }, {"add up to 4"});
  refusal([&](auto& m) { m.block.attention.inputs.pop_back(); }, {"2 input layers"});
  refusal([&](auto& m) { m.block.attention.inputs.resize(1); }, {"32 outputs", "32 queries"});
  refusal([&](auto& m) { m.block.attention.rotary_size = 8; }, {"[9, 16]", "rotary size of 8"});
  refusal([&](auto& m) { m.block.attention.rotary_size = 18; }, {"at most the head size"});
  refusal([&](auto& m) { m.context.rotary = {}; }, {"set head_size"});
  refusal([&](auto& m) { m.block.attention.output = {}; }, {"output layer has no weight"});
  refusal([&](auto& m) { m.block.attention.window = 0; }, {"window is 0"});
  refusal([&](auto& m) { m.block.feed_forward.inputs.clear(); }, {"0 input layers"});
}
