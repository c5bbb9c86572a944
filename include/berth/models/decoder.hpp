// A language model of any family, split over devices.
#pragma once

#include <berth/models/decoder_weights.hpp>
#include <berth/models/detail/decoder_core.hpp>
#include <berth/models/objective.hpp>

namespace berth {

template <class T, class D>
class decoder_stage;

namespace detail {

/// The pipeline stage that calls a user's objective. The head is on `D`, and the result goes to
/// `Home`.
template <class T, class D, class Home, class Objective>
struct objective_step {
  std::shared_ptr<const decoder_core> core;
  Objective objective;
  double cost = core->head_cost();

  template <class Batch>
  tensor<float, Home> operator()(const tensor<T, D>& x, const Batch& batch) const {
    const output_head<T, D> head{access::typed<weight<T, D>>(core->head[0]),
                                 core->family->config().logit_softcap};
    return transfer<Home>(
        objective(access::make<T, D>(core->final_norm(access::of(x))), head, batch));
  }
};

/// A `token_batch<D>`, or a struct with one as its member `tokens`.
template <class Batch, class D>
concept TokensOn =
    std::derived_from<std::remove_cvref_t<decltype(tokens_in(std::declval<const Batch&>()))>,
                      token_batch<D>>;

}  // namespace detail

/// The embedding and any tower are on the first device, the blocks follow in the devices' order,
/// and the head is on the last. A tied head is on the first: the hidden states travel back to it,
/// and the weight never has a second copy. Each tensor is read straight to its own device. Copies
/// share them.
template <class Family, Floating T, Device First, Device... Rest>
class decoder {
 public:
  using last_device = std::tuple_element_t<sizeof...(Rest), std::tuple<First, Rest...>>;

  explicit decoder(const decoder_weights<Family>& weights, const decoder_options& options = {})
      : core_(detail::decoder_core::load(
            weights, options, dtype_of<T>,
            {&detail::device_for<First>(), &detail::device_for<Rest>()...})) {}

  const typename Family::config& config() const {
    return static_cast<const typename Family::config&>(core_->family->config());
  }

  /// The trainable tensors, under the names that a checkpoint has. An adapter's end in `.adapter.a`
  /// and
  /// `.adapter.b`.
  const parameter_list& parameters() const { return core_->parameters; }

  /// The scaled embeddings, before any `make_embedding` of the family: [tokens] to [tokens,
  /// hidden].
  template <Index I>
  tensor<T, First> embed(const tensor<I, First>& ids) const {
    return detail::access::make<T, First>(core_->embed(detail::access::of(ids).value));
  }

  /// The same for a batch's ids, with the tower's features in place of its images' tokens.
  tensor<T, First> embed(const token_batch<First>& batch) const {
    return detail::access::make<T, First>(core_->embed(detail::erase_tokens(batch)));
  }

  template <class X, class Fix = detail::advice<X, First>>
  void embed(const X&) const = delete;

  /// What the head takes: [tokens, hidden] after the final norm, on `D`. It runs the stages one
  /// after another, and records a graph unless under `no_grad`. Throws for sharded weights.
  template <Device D = last_device>
  tensor<T, D> hidden_states(const token_batch<First>& batch) const {
    using namespace detail;
    return access::make<T, D>(
        transferred(device_for<D>(), core_->hidden_states(sites<token_batch<First>>, &batch)));
  }

  template <class D = last_device, class X, class Fix = detail::advice<X, First>>
  void hidden_states(const X&) const = delete;

  /// The LM head on `D`: itself if it is there, and otherwise a `transfer` of it. Throws if it is
  /// split or sharded.
  template <Device D>
  output_head<T, D> head_on() const {
    using namespace detail;
    return {access::typed<weight<T, D>>(core_->head_on(device_for<D>())),
            core_->family->config().logit_softcap};
  }

  /// The whole model as a pipeline that ends in `objective(hidden, head, batch)`, with its result
  /// on the first device. `head` is an `output_head`. The objective takes any device, since the
  /// head's depends on the checkpoint. `Batch` is a `token_batch`, or a struct that has one as its
  /// member `tokens`.
  template <detail::TokensOn<First> Batch = token_batch<First>, class Objective = next_token_loss>
  pipeline<Batch, tensor<float, First>> make_pipeline(Objective objective = {}) const {
    return finish<Batch>(core_->with_embedding({}, sites<Batch>), std::move(objective));
  }

  /// The same, but the blocks start from what `embeddings` gives, which is [tokens, hidden], and
  /// from the batch's `positions`. Its pixels are not used, and its `ids` only by a family that
  /// reads them.
  template <detail::TokensOn<First> Batch, class Objective = next_token_loss>
  pipeline<Batch, tensor<float, First>> make_pipeline_from(
      const pipeline<Batch, tensor<T, First>>& embeddings, Objective objective = {}) const {
    return finish<Batch>(detail::access::of(embeddings), std::move(objective));
  }

  template <class Batch, class Given, class... Objective,
            class Fix = detail::advice<Given, tensor<T, First>>>
    requires(!std::same_as<Given, tensor<T, First>>)
  void make_pipeline_from(const pipeline<Batch, Given>&, const Objective&...) const = delete;

  /// The blocks of each device, to call by yourself: a Hana tuple of `decoder_stage`s.
  auto stages() const {
    auto run = core_->runs.begin();
    return boost::hana::tuple<decoder_stage<T, First>, decoder_stage<T, Rest>...>{
        detail::access::typed<decoder_stage<T, First>>(*run++),
        detail::access::typed<decoder_stage<T, Rest>>(*run++)...};
  }

 private:
  friend struct detail::access;

  const std::shared_ptr<const detail::decoder_core>& erased() const { return core_; }

  template <class Batch>
  static constexpr detail::stage_site sites[] = {
      {&detail::device_for<First>, &detail::fetch_tokens<Batch, First>},
      {&detail::device_for<Rest>, &detail::fetch_tokens<Batch, Rest>}...};

  template <class Batch, class Objective>
  pipeline<Batch, tensor<float, First>> finish(const detail::stage_list& start,
                                               Objective objective) const {
    using namespace detail;
    const stage_list blocks = core_->with_blocks(start, sites<Batch>);
    if constexpr (std::is_same_v<Objective, next_token_loss>) {
      return access::typed<pipeline<Batch, tensor<float, First>>>(
          core_->with_next_token_loss(blocks, sites<Batch>));
    } else {
      require(!core_->splits_head(),
              "make_pipeline: with split_head no device has the whole head, so the objective must "
              "be next_token_loss");
      const auto ending_on = [&]<class D>(D) {
        const auto whole = access::typed<pipeline<Batch, tensor<T, D>>>(blocks).then(
            objective_step<T, D, First, Objective>{core_, objective});
        return access::typed<pipeline<Batch, tensor<float, First>>>(
            core_->reading_head(access::of(whole)));
      };
      return core_->tied ? ending_on(First{}) : ending_on(last_device{});
    }
  }

  std::shared_ptr<const detail::decoder_core> core_;
};

/// Consecutive blocks on `D`. Copies share them.
template <class T, class D>
class decoder_stage {
 public:
  std::int64_t first_block() const { return run_->first_block; }
  std::int64_t blocks() const { return std::ssize(run_->blocks); }
  double cost() const { return run_->cost; }  ///< multiply-adds per token
  const parameter_list& parameters() const { return run_->parameters; }

  /// [tokens, hidden] to the same. Throws if the family passes a struct between its blocks.
  tensor<T, D> operator()(const tensor<T, D>& x, const token_batch<D>& batch) const {
    using namespace detail;
    return access::make<T, D>((*run_)(access::of(x), erase_tokens(batch)));
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;

 private:
  friend struct detail::access;

  explicit decoder_stage(std::shared_ptr<const detail::block_run> run) : run_(std::move(run)) {}

  std::shared_ptr<const detail::block_run> run_;
};

}  // namespace berth
