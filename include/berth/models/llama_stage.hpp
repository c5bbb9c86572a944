// The blocks of a Llama that sit on one device.
#pragma once

#include <berth/models/llama_loader.hpp>
#include <berth/models/token_batch.hpp>
#include <berth/nn/parameters.hpp>
#include <berth/nn/recompute.hpp>
#include <berth/tensor/detail/stand_in.hpp>

namespace berth {
namespace detail {

template <class T>
struct block_run {
  using pointer = std::shared_ptr<const block_run>;

  std::vector<block_data> blocks;
  tensor<float, stand_in> frequencies;
  parameter_list parameters;
  i64 first_block = 0;
  bool recomputes = false;
  double cost = 0;

  [[gnu::noinline]] static pointer load(device& place, const llama_loader& loader,
                                        std::size_t position) {
    const standing_in scope(place);
    auto run = std::make_shared<block_run>();
    run->first_block = loader.first_block(position);
    for (i64 index = run->first_block; index < loader.first_block(position + 1); ++index) {
      block_data& block = run->blocks.emplace_back([&] {
        const auto typed = loader.load_block<T, stand_in>(index);
        collect(run->parameters, llama_config::block_name(index), typed);
        return access::of(typed);
      }());
      block.join_weights();
      run->cost += loader.config().block_cost();
    }
    run->frequencies = from_vector<float, stand_in>(loader.config().frequencies);
    run->recomputes = loader.options().recompute;
    return run;
  }

  [[gnu::noinline]] static tensor<T, stand_in> apply(
      const pointer& run, tensor<T, stand_in> x, const tensor<std::int32_t, stand_in>& positions,
      const tensor<i64, stand_in>& dropout_keys, const std::vector<i64>& lengths) {
    const sequence_context<stand_in> context{rotary_table(positions, run->frequencies),
                                             dropout_keys, lengths};
    for (std::size_t i = 0; i < run->blocks.size(); ++i) {
      const auto block = [run, i, context](const variable& input, bool only_graph) {
        return run->blocks[i](input, context, only_graph);
      };
      const variable& input = access::of(x);
      x = access::make<T, stand_in>(run->recomputes ? recomputed(block, input)
                                                    : block(input, false));
    }
    return x;
  }
};

}  // namespace detail

/// Consecutive blocks on `D`. Copies share them.
template <class T, class D>
class llama_stage {
 public:
  llama_stage(const detail::llama_loader& loader, std::size_t position)
      : run_(detail::block_run<T>::load(detail::device_for<D>(), loader, position)) {}

  std::int64_t first_block() const { return run_->first_block; }
  std::int64_t blocks() const { return std::ssize(run_->blocks); }
  double cost() const { return run_->cost; }  ///< multiply-adds a token
  const parameter_list& parameters() const { return run_->parameters; }

  /// [tokens, hidden] to the same.
  tensor<T, D> operator()(const tensor<T, D>& x, const token_batch<D>& batch) const {
    using namespace detail;
    return retagged<D>(block_run<T>::apply(run_, retagged<stand_in>(x),
                                           retagged<stand_in>(batch.positions),
                                           retagged<stand_in>(batch.dropout_keys), batch.lengths));
  }

  template <class... X, class Fix = detail::advice<X..., D>>
  void operator()(const X&...) const = delete;

 private:
  typename detail::block_run<T>::pointer run_;
};

}  // namespace berth
