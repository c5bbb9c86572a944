// A Llama, Qwen2 or Qwen3 model, split over devices.
#pragma once

#include <berth/models/llama_stage.hpp>
#include <berth/nn/embedding.hpp>
#include <berth/parallel/detail/last_stage.hpp>
#include <berth/parallel/pipeline.hpp>
#include <berth/quant/loss.hpp>

namespace berth {

namespace detail {

/// With `unscaled`, the caller promises a backward pass from exactly this loss.
template <class T, class D>
tensor<float, D> next_token_entropy(const tensor<T, D>& hidden, const weight<T, D>& head,
                                    const token_batch<D>& batch, bool unscaled) {
  loss_options<D> options{.counted_rows = batch.counted, .accumulate_into_grad = unscaled};
  if (batch.n_items.has_value()) options.n_items = batch.n_items;
  if (batch.loss_scale.has_value()) options.loss_scale = batch.loss_scale;
  return linear_cross_entropy(hidden, head, batch.targets, options);
}

}  // namespace detail

/// The usual objective: the cross-entropy of each next token. It may be scaled, added to another,
/// or only read. A trained head's gradient then waits in a buffer of its own until `backward`; a
/// model's pipeline that ends with this very objective needs none.
struct next_token_loss {
  template <class T, class D>
  tensor<float, D> operator()(const tensor<T, D>& hidden, const weight<T, D>& head,
                              const token_batch<D>& batch) const {
    return detail::next_token_entropy(hidden, head, batch, false);
  }
};

namespace detail {

template <class T, class D>
struct llama_head {
  rms_norm<T, D> norm;
  weight<T, D> matrix;
};

/// `tied` has a value if the head is the embedding.
template <class T, class D>
[[gnu::noinline]] llama_head<T, D> load_head(const llama_loader& loader, const tensor<T, D>& tied,
                                             parameter_list& trained) {
  llama_head<T, D> head{loader.load_norm<T, D>("model.norm"),
                        tied.has_value() ? tied : loader.load_matrix<T, D>("lm_head.weight")};
  collect(trained, "model.norm.weight", head.norm.weight);
  collect(trained, "lm_head.weight", head.matrix);
  return head;
}

template <class Batch>
const auto& tokens_in(const Batch& batch) {
  if constexpr (requires { batch.tokens; })
    return batch.tokens;
  else
    return batch;
}

// The model's parts as stages of a pipeline. Each is compiled once for its own device and the
// next, however many others there are.

template <class T, class D>
struct embedding_step {
  embedding<T, D> table;
  double cost = 0;

  template <class Batch>
  tensor<T, D> operator()(const Batch& batch) const {
    return table(tokens_in(batch).ids);
  }
};

template <class T, class D>
struct blocks_step {
  llama_stage<T, D> stage;
  double cost = stage.cost();

  template <class Batch>
  tensor<T, D> operator()(const tensor<T, D>& x, const Batch& batch) const {
    return stage(x, tokens_in(batch));
  }
};

template <class T, class From, class To>
struct transfer_step {
  double cost = 0;

  tensor<T, To> operator()(const tensor<T, From>& x) const { return transfer<To>(x); }
};

template <class T, class D, class Home, class Objective>
struct head_step {
  llama_head<T, D> head;
  Objective objective;
  double cost;

  template <class Batch>
  tensor<float, Home> operator()(const tensor<T, D>& x, const Batch& batch) const {
    if constexpr (std::is_same_v<Objective, next_token_loss>)
      return transfer<Home>(next_token_entropy(head.norm(x), head.matrix, batch, in_last_stage()));
    else
      return transfer<Home>(objective(head.norm(x), head.matrix, batch));
  }
};

template <class To, class Batch, class T, class From>
[[gnu::noinline]] pipeline<Batch, tensor<T, To>> then_on(
    const pipeline<Batch, tensor<T, From>>& start) {
  if constexpr (std::is_same_v<From, To>)
    return start;
  else
    return start.then(transfer_step<T, From, To>{});
}

template <class Batch, class Output, class T, class D, class... Rest>
auto then_stages(const pipeline<Batch, Output>& start, const llama_stage<T, D>& next,
                 const Rest&... rest) {
  auto longer = then_on<D>(start).then(blocks_step<T, D>{next});
  if constexpr (sizeof...(Rest) == 0)
    return longer;
  else
    return then_stages(longer, rest...);
}

}  // namespace detail

/// The embedding is on the first device, the blocks follow in the devices' order, and the head is
/// on the last. A tied head is on the first: the hidden states travel back to it, and the weight
/// never has a second copy. Each tensor is read straight to its own device.
template <Floating T, Device First, Device... Rest>
class llama {
 public:
  using last_device = std::tuple_element_t<sizeof...(Rest), std::tuple<First, Rest...>>;
  using stage_tuple = boost::hana::tuple<llama_stage<T, First>, llama_stage<T, Rest>...>;

  explicit llama(const llama_weights& weights, const llama_options& options = {})
      : llama(detail::llama_loader(weights, options, 1 + sizeof...(Rest)),
              std::index_sequence_for<Rest...>{}) {}

  const llama_config& config() const { return config_; }
  const stage_tuple& stages() const { return stages_; }

  /// What is trained, under the names that a checkpoint has. An adapter's end in `.adapter.a` and
  /// `.adapter.b`.
  const parameter_list& parameters() const { return parameters_; }

  /// The whole model as a pipeline that ends in `objective(hidden, head, batch)`, with its result
  /// on the first device. The objective takes any device, since the head's depends on the
  /// checkpoint. `Batch` is a `token_batch`, or a Hana struct that has one as its member `tokens`.
  template <class Batch = token_batch<First>, class Objective = next_token_loss>
  pipeline<Batch, tensor<float, First>> make_pipeline(Objective objective = {}) const {
    using namespace detail;
    const auto embedded = pipeline<Batch>{}.then(embedding_step<T, First>{embedding_});
    const auto hidden = boost::hana::unpack(
        stages_, [&](const auto&... each) { return then_stages(embedded, each...); });
    if (config_.tied)
      return then_on<First>(hidden).then(
          head_step<T, First, First, Objective>{tied_head_, objective, config_.head_cost()});
    return hidden.then(
        head_step<T, last_device, First, Objective>{own_head_, objective, config_.head_cost()});
  }

 private:
  template <std::size_t... I>
  llama(const detail::llama_loader& loader, std::index_sequence<I...> /*rest*/)
      : config_(loader.config()),
        embedding_{loader.load<T, First>("model.embed_tokens.weight"), config_.padding_id},
        stages_{llama_stage<T, First>(loader, 0), llama_stage<T, Rest>(loader, I + 1)...} {
    detail::collect(parameters_, "model.embed_tokens.weight", embedding_.weight);
    boost::hana::unpack(stages_, [&](const auto&... each) {
      (detail::append(parameters_, each.parameters()), ...);
    });
    if (config_.tied)
      tied_head_ = detail::load_head<T, First>(loader, embedding_.weight, parameters_);
    else
      own_head_ = detail::load_head<T, last_device>(loader, {}, parameters_);
  }

  llama_config config_;
  embedding<T, First> embedding_;
  stage_tuple stages_;
  detail::llama_head<T, First> tied_head_;
  detail::llama_head<T, last_device> own_head_;
  parameter_list parameters_;
};

}  // namespace berth
