// Every public operation on two or more tensors takes one device, and rejects any other.
#include <berth/berth.hpp>
#include <berth/quant/loss.hpp>
#include <berth/train/grpo_loss.hpp>

#include <doctest/doctest.h>

using namespace berth;

namespace misuse {

/// One argument of each kind.
template <class D>
struct arguments {
  tensor<float, D> x;
  tensor<bf16, D> half;
  tensor<bool, D> mask;
  tensor<std::int64_t, D> ids;
  quantized<D> packed;
  weight<float, D> matrix;
  loss_options<D> options;
  divergence_options<D> divergence;
  loss_buffers<float, D> buffers;
  linear<float, D> projection;
  embedding<float, D> table;
  rms_norm<float, D> norm;
  layer_norm<float, D> centring_norm;
  std::vector<tensor<float, D>> list;
  ranking<float, D> best;
  loss_scaler<D> scaler;
  token_batch<D> tokens;
  communicator<D> ranks;
  transformer_block<float, D> block;
  sequence_context<D> context;
  output_head<float, D> head;
  key_value_cache<D> cache;
};

/// A custom op's forward, or its backward, whose result is fixed.
template <class Result>
struct returning {
  template <class... X>
  Result operator()(const X&... /*inputs*/) const {
    return {};
  }
};

}  // namespace misuse

using misuse::arguments;
using misuse::returning;

// The expression compiles if `a` and `b` are on one device, and only then. `D` is the device of
// `a`. The static_assert lets nvcc's front end check the same, without a program to run.
#define ONE_DEVICE(...) ONE_DEVICE_AS(DOCTEST_ANONYMOUS(Takes), __VA_ARGS__)
#define ONE_DEVICE_AS(Takes, ...)                                                \
  template <class D, class Other>                                                \
  concept Takes = requires(arguments<D> a, arguments<Other> b) { __VA_ARGS__; }; \
  TEST_CASE("only one device is taken by " #__VA_ARGS__) {                       \
    constexpr bool same = Takes<gpu<1>, gpu<1>> && Takes<cpu<0>, cpu<0>>;        \
    constexpr bool mixed = Takes<gpu<0>, gpu<1>> || Takes<gpu<0>, cpu<0>> ||     \
                           Takes<cpu<0>, gpu<0>> || Takes<cpu<0>, cpu<1>>;       \
    static_assert(same && !mixed, #__VA_ARGS__);                                 \
    CHECK((same && !mixed));                                                     \
  }

// NOLINTBEGIN(readability-identifier-naming): the concepts' names are generated
// clang-format off
ONE_DEVICE(a.x = b.x)
ONE_DEVICE(tensor<float, D>(b.x))
ONE_DEVICE(a.x = b.half.grad())
ONE_DEVICE(a.x + b.half)
ONE_DEVICE(a.x - b.x)
ONE_DEVICE(a.x * b.ids)
ONE_DEVICE(a.x / b.x)
ONE_DEVICE(a.x += b.x)
ONE_DEVICE(a.x -= b.x)
ONE_DEVICE(a.x *= b.x)
ONE_DEVICE(a.x /= b.x)
ONE_DEVICE(minimum(a.x, b.x))
ONE_DEVICE(maximum(a.x, b.x))
ONE_DEVICE(a.x < b.x)
ONE_DEVICE(a.x <= b.x)
ONE_DEVICE(a.x > b.x)
ONE_DEVICE(a.x >= b.x)
ONE_DEVICE(a.x == b.x)
ONE_DEVICE(a.x != b.x)
ONE_DEVICE(a.mask & b.mask)
ONE_DEVICE(a.mask | b.mask)
ONE_DEVICE(where(b.mask, a.x, a.x))
ONE_DEVICE(where(a.mask, b.x, 0))
ONE_DEVICE(where(a.mask, a.x, b.x))
ONE_DEVICE(swiglu(a.x, b.x))
ONE_DEVICE(concatenate(a.x, b.x))
ONE_DEVICE(concatenate(a.x, b.x, 1))
ONE_DEVICE(matmul(a.x, b.x))
ONE_DEVICE(matmul_transposed(a.x, b.x))

ONE_DEVICE(backward(a.x, b.x))
ONE_DEVICE(backward(a.x, b.x, until(a.x)))
ONE_DEVICE(custom_op(returning<decltype(a.x)>(), returning<decltype(b.x)>(), a.x))
ONE_DEVICE(custom_op(returning<decltype(a.x)>(), returning<std::pair<decltype(a.x), decltype(b.x)>>(), a.x, a.x))
ONE_DEVICE(custom_op(returning<decltype(a.x)>(), returning<std::pair<decltype(a.x), decltype(b.x)>>(), a.x, b.x))

ONE_DEVICE(a.packed = b.packed)
ONE_DEVICE(quantized<D>(b.packed))
ONE_DEVICE(a.matrix = b.matrix)
ONE_DEVICE(a.matrix = b.packed)
ONE_DEVICE(weight<float, D>(b.x))
ONE_DEVICE(matmul_transposed(a.x, b.packed))
ONE_DEVICE(matmul_transposed(a.x, b.matrix))

ONE_DEVICE(cross_entropy(a.x, b.ids))
ONE_DEVICE(cross_entropy(a.x, a.ids, b.options))
ONE_DEVICE(cross_entropy_into(a.x, b.ids, a.buffers))
ONE_DEVICE(cross_entropy_into(a.x, a.ids, b.buffers))
ONE_DEVICE(cross_entropy_into(a.x, a.ids, a.buffers, b.options))
ONE_DEVICE(linear_cross_entropy(b.x, a.x, a.ids))
ONE_DEVICE(linear_cross_entropy(a.x, b.x, a.ids))
ONE_DEVICE(linear_cross_entropy(a.x, a.x, b.ids))
ONE_DEVICE(linear_cross_entropy(a.x, a.x, a.ids, b.options))
ONE_DEVICE(linear_cross_entropy_into(b.x, a.x, a.ids, a.buffers))
ONE_DEVICE(linear_cross_entropy_into(a.x, b.x, a.ids, a.buffers))
ONE_DEVICE(linear_cross_entropy_into(a.x, a.x, b.ids, a.buffers))
ONE_DEVICE(linear_cross_entropy_into(a.x, a.x, a.ids, b.buffers))
ONE_DEVICE(linear_cross_entropy_into(a.x, a.x, a.ids, a.buffers, b.options))
ONE_DEVICE(token_log_probs(b.x, a.x, a.ids))
ONE_DEVICE(token_log_probs(a.x, b.x, a.ids))
ONE_DEVICE(token_log_probs(a.x, a.x, b.ids))
ONE_DEVICE(token_log_probs(a.x, a.x, a.ids, b.options))
ONE_DEVICE(linear_cross_entropy(a.x, b.packed, a.ids))
ONE_DEVICE(linear_cross_entropy(a.x, b.matrix, a.ids))
ONE_DEVICE(linear_cross_entropy(a.x, a.matrix, b.ids))
ONE_DEVICE(linear_cross_entropy_into(a.x, b.packed, a.ids, a.buffers))
ONE_DEVICE(token_log_probs(a.x, b.matrix, a.ids))

ONE_DEVICE(linear_divergence(b.x, a.x, a.half, a.half, a.ids))
ONE_DEVICE(linear_divergence(a.x, b.x, a.half, a.half, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.x, b.half, a.half, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.x, a.half, b.half, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.x, b.half, b.half, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.x, a.half, a.half, b.ids))
ONE_DEVICE(linear_divergence(a.x, a.matrix, a.half, b.packed, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.head, a.x, b.head, a.ids))
ONE_DEVICE(linear_divergence(a.x, a.x, a.x, a.x, a.ids, b.divergence))
ONE_DEVICE(linear_divergence_into(a.x, a.x, b.x, a.x, a.ids, a.buffers))
ONE_DEVICE(linear_divergence_into(a.x, a.x, a.x, a.x, a.ids, b.buffers))
ONE_DEVICE(linear_divergence_into(a.x, a.x, a.x, a.x, a.ids, a.buffers, b.divergence))
ONE_DEVICE(divergence_options<D>{.n_items = b.ids})
ONE_DEVICE(divergence_options<D>{.teacher_bias = b.x})
ONE_DEVICE(loss_options<D>{.entropy = b.x})
ONE_DEVICE(mse_loss(a.x, b.half))

ONE_DEVICE(pow(a.x, b.x))
ONE_DEVICE(a.x[b.ids])
ONE_DEVICE(select(a.x, 1, b.ids))
ONE_DEVICE(scatter(a.x, 0, b.ids, a.x))
ONE_DEVICE(scatter(a.x, 0, a.ids, b.x))
ONE_DEVICE(concatenate({a.x, a.x, b.x}, 1))
ONE_DEVICE(stack({a.x, a.x, b.x}))
ONE_DEVICE(a.x + zeros_like(b.x))
ONE_DEVICE(conv1d(a.x, b.x))
ONE_DEVICE(conv1d(a.x, a.x, b.x))
ONE_DEVICE(conv2d(b.x, a.x, a.x))
ONE_DEVICE(conv2d(a.x, a.x, b.x, conv_options{}))
ONE_DEVICE(convolution<float, D>{}(b.x))
ONE_DEVICE(scaled_dot_product_attention(a.x, a.x, a.x, b.mask))
ONE_DEVICE(scaled_dot_product_attention(a.x, a.x, a.x, b.half, attention_options{}))
ONE_DEVICE(a.projection = clone(b.projection))
ONE_DEVICE(a.projection = detach(b.projection))
ONE_DEVICE(cast<bf16>(a.projection)(b.half))
ONE_DEVICE(std::declval<decoder<llama_family, float, D>>().hidden_states(b.tokens))

ONE_DEVICE(a.projection(b.x))
ONE_DEVICE(a.projection(a.x, b.ids))
ONE_DEVICE(a.projection.gated(a.x, b.x))
ONE_DEVICE(a.projection.gated(a.x, a.x, b.ids))
ONE_DEVICE(a.projection = b.projection)
ONE_DEVICE(a.projection.adapter = b.projection.adapter)
ONE_DEVICE(a.table(b.ids))
ONE_DEVICE(a.norm(b.x))
ONE_DEVICE(embed(a.x, b.ids))
ONE_DEVICE(rms_normalize(a.x, b.x))
ONE_DEVICE(rms_normalize(a.x, b.x, 1e-5F))
ONE_DEVICE(rotary_table(a.ids, b.x))
ONE_DEVICE(rotary_table(a.ids, b.x, {2, 3, 3}))
ONE_DEVICE(rope(a.x, b.x))
ONE_DEVICE(causal_attention(b.x, a.x, a.x))
ONE_DEVICE(causal_attention(a.x, b.x, a.x))
ONE_DEVICE(causal_attention(a.x, a.x, b.x))
ONE_DEVICE(scaled_dot_product_attention(b.x, a.x, a.x))
ONE_DEVICE(scaled_dot_product_attention(a.x, b.x, a.x, attention_options{.causal = true}))
ONE_DEVICE(scaled_dot_product_attention(a.x, a.x, b.x, attention_options{}))
ONE_DEVICE(recompute(a.projection, b.x))
ONE_DEVICE(std::declval<decoder_stage<float, D>>()(b.x, a.tokens))
ONE_DEVICE(std::declval<decoder_stage<float, D>>()(a.x, b.tokens))
ONE_DEVICE(rms_normalize(a.x, b.x, 1e-5F, 1))
ONE_DEVICE(attention_with_lse(a.x, b.x, a.x))
ONE_DEVICE(cached_attention_with_lse(a.x, a.x, a.x, b.cache))
ONE_DEVICE(a.block.attention.as_residual()(b.x, a.context))
ONE_DEVICE(a.block.attention.as_residual()(a.x, b.context))
ONE_DEVICE(a.block.attention.mixer()(b.x, a.context))
ONE_DEVICE(gated_mixer{}(a.x, b.context))
ONE_DEVICE(causal_convolution<float, D>{}(b.x))
ONE_DEVICE(causal_convolution<float, D>{}(a.x, {1}, b.cache))
ONE_DEVICE(gated_delta_rule(a.x, a.x, a.x, b.x, a.x, {1}))
ONE_DEVICE(gated_delta_rule(a.x, a.x, a.x, a.x, a.x, {1}, b.cache))
ONE_DEVICE(gated_delta_mixer<float, D>{}(b.x, a.context))
ONE_DEVICE(gated_attention_mixer<float, D>{}(a.x, b.context))
ONE_DEVICE(shared_expert_mixer<float, D>{}(b.x, a.context))
ONE_DEVICE(std::declval<sink_attention_mixer<float, D>>()(b.x, a.context))
ONE_DEVICE(std::declval<sink_attention_mixer<float, D>>()(a.x, b.context))
ONE_DEVICE(report_routing(b.x, route(a.x, 1), a.projection, a.context))
ONE_DEVICE(report_routing(a.x, route(b.x, 1), a.projection, a.context))
ONE_DEVICE(report_routing(a.x, route(a.x, 1), b.projection, a.context))
ONE_DEVICE(report_routing(a.x, route(a.x, 1), a.projection, b.context))
ONE_DEVICE(std::declval<per_layer_embedding<float, D>>()(b.x, a.tokens.ids))
ONE_DEVICE(std::declval<per_layer_embedding<float, D>>()(a.x, b.tokens.ids))
ONE_DEVICE(std::declval<per_layer_embedding<float, D>>()(a.x, a.tokens.ids, b.ids))
ONE_DEVICE(std::declval<per_layer_gate<float, D>>()(b.x, a.x))
ONE_DEVICE(std::declval<per_layer_gate<float, D>>()(a.x, b.x))
ONE_DEVICE(std::declval<per_layer_gate<float, D>>()(a.x, a.x, b.ids))
ONE_DEVICE(a.block.attention.as_residual()(a.x, a.context, b.x))
ONE_DEVICE(std::declval<attention_mixer<float, D>&>().query_scale = b.x)
ONE_DEVICE(a.block(b.x, a.context))
ONE_DEVICE(a.block(a.x, b.context))
ONE_DEVICE(a.block(b.x, b.context))
ONE_DEVICE(a.block.attention(b.x, a.context))
ONE_DEVICE(a.block.attention(a.x, b.context))
ONE_DEVICE(a.block.feed_forward(b.x, a.context))
ONE_DEVICE(a.block.feed_forward(a.x, b.context))
ONE_DEVICE(a.context.window_rotary = b.x)
ONE_DEVICE(linear_cross_entropy(a.x, b.head, a.ids))
ONE_DEVICE(linear_cross_entropy(a.x, a.head, b.ids))
ONE_DEVICE(linear_cross_entropy(a.x, a.head, a.ids, b.options))
ONE_DEVICE(token_log_probs(a.x, b.head, a.ids))
ONE_DEVICE(token_log_probs(a.x, a.head, b.ids))
ONE_DEVICE(std::declval<decoder<llama_family, float, D>>().embed(b.ids))
ONE_DEVICE(std::declval<decoder<llama_family, float, D>>().embed(b.tokens))
ONE_DEVICE(std::declval<decoder<llama_family, float, D>>().make_pipeline_from(pipeline<token_batch<D>, decltype(b.x)>()))
ONE_DEVICE(std::declval<decoder<llama_family, float, D>>().template make_pipeline<decltype(b.tokens)>())
ONE_DEVICE(clip_grad_norm<D>({}, 1, b.x))
ONE_DEVICE(a.scaler.update(b.mask))
ONE_DEVICE(a.ranks.all_reduce(b.x))
ONE_DEVICE(a.ranks.all_reduce(b.ids, collective_op::max))
ONE_DEVICE(a.ranks.all_gather(b.half))
ONE_DEVICE(a.ranks.broadcast(b.x))
ONE_DEVICE(a.ranks.broadcast(b.mask, 1))
ONE_DEVICE(pipeline<decltype(a.x)>().then(a.norm).then(b.projection))
ONE_DEVICE(make_pipeline<decltype(a.x)>(boost::hana::make_tuple(a.norm, b.projection)))

// With the type spelled out, as nvcc does not look into a bare braced list here.
ONE_DEVICE(loss_options<D>{.n_items = b.ids})
ONE_DEVICE(loss_options<D>{.class_weight = b.x})
ONE_DEVICE(loss_options<D>{.token_weight = b.x})
ONE_DEVICE(loss_options<D>{.bias = b.x})
ONE_DEVICE(loss_options<D>{.loss_scale = b.x})
ONE_DEVICE(loss_options<D>{.lse = b.x})
ONE_DEVICE(loss_options<D>{.argmax = b.ids})
ONE_DEVICE(loss_options<D>{.accuracy = b.x})
ONE_DEVICE(loss_buffers<float, D>{.loss = b.x})
ONE_DEVICE(loss_buffers<float, D>{.d_input = b.x})
ONE_DEVICE(loss_buffers<float, D>{.d_weight = b.x})
ONE_DEVICE(loss_buffers<float, D>{.d_bias = b.x})
ONE_DEVICE(loss_buffers<float, D>{.upstream = b.x})

ONE_DEVICE(gather(a.x, 0, b.ids))
ONE_DEVICE(index_select(a.x, 0, b.ids))
ONE_DEVICE(index_add(b.x, 0, a.ids, a.x))
ONE_DEVICE(index_add(a.x, 0, b.ids, a.x))
ONE_DEVICE(index_add(a.x, 0, a.ids, b.x))
ONE_DEVICE(stack(a.x, b.x))
ONE_DEVICE(stack(a.x, b.x, 1))
ONE_DEVICE(layer_normalize(b.x, a.x, a.x))
ONE_DEVICE(layer_normalize(a.x, b.x, a.x))
ONE_DEVICE(layer_normalize(a.x, a.x, b.x, 1e-5F))
ONE_DEVICE(a.centring_norm(b.x))
ONE_DEVICE(a.centring_norm = b.centring_norm)

// A result stays on its operand's device.
ONE_DEVICE(a.best = topk(b.x, 2))
ONE_DEVICE(a.best = sort(b.x))
ONE_DEVICE(gather(a.x, 0, topk(b.x, 2).indices))
ONE_DEVICE(a.ids = one_hot(b.ids, 2))
ONE_DEVICE(a.list = split(b.x, 0, 2))
ONE_DEVICE(a.x = stack(b.list))
ONE_DEVICE(a.x = cumsum(b.x))
ONE_DEVICE(a.x = permute(b.x, {1, 0}))
ONE_DEVICE(a.x = squeeze(b.x))
ONE_DEVICE(a.x = unsqueeze(b.x, 0))
ONE_DEVICE(a.x = pad(b.x, 0, 1, 1))
ONE_DEVICE(a.x = sin(b.x))
ONE_DEVICE(a.x = cos(b.x))
ONE_DEVICE(a.x = rsqrt(b.x))
ONE_DEVICE(a.x = gelu_tanh(b.x))
ONE_DEVICE(a.x = logsumexp(b.x))
ONE_DEVICE(a.x = variance(b.x))
ONE_DEVICE(a.x = sum(b.x, {0, 1}))
ONE_DEVICE(a.cache = b.cache)
ONE_DEVICE(a.context.cache = b.cache)
ONE_DEVICE(key_value_cache<D>(b.cache))
ONE_DEVICE(cached_attention(a.x, a.x, a.x, b.cache))
ONE_DEVICE(cached_attention(a.x, b.x, a.x, a.cache))
ONE_DEVICE(sample_tokens(a.x, b.ids, {}))
ONE_DEVICE(grpo_loss(a.x, b.x, a.x, a.x))
ONE_DEVICE(grpo_loss(a.x, a.x, a.x, b.x))
// clang-format on
// NOLINTEND(readability-identifier-naming)
