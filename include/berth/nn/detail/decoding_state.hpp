// What a pass has while it decodes: the GEMM for few rows, and a cache of the adapters in the form
// that GEMMs take, so that no token converts them again.
#pragma once

#include <berth/quant/weight.hpp>

#include <algorithm>
#include <bit>
#include <map>
#include <span>
#include <vector>

namespace berth::detail {

class dispatch;

/// Identifies cached arrays by everything that they depend on.
class adapter_key {
 public:
  /// `kind` is a string literal that tells one function's results from another's.
  explicit adapter_key(const char* kind) : words_{std::bit_cast<i64>(kind)} {}

  adapter_key& add(i64 setting) {
    words_.push_back(setting);
    return *this;
  }
  adapter_key& add(dtype type) { return add(static_cast<i64>(type)); }
  adapter_key& add(float scale) { return add(i64{std::bit_cast<std::int32_t>(scale)}); }
  adapter_key& add(const array& source) {
    sources_.push_back(source.memory);
    for (int axis = 0; axis < source.rank(); ++axis)
      add(source.extents[axis]).add(source.strides[axis]);
    return add(static_cast<i64>(source.memory->serial())).add(source.offset);
  }

 private:
  friend class decoding_state;

  std::vector<i64> words_;
  std::vector<std::shared_ptr<storage>> sources_;
};

class decoding_state {
 public:
  /// y = x W', or y += x W', with the weights' outputs side by side in y. With `experts`, the one
  /// weight is a uniform quantized stack, and each expert's rows are multiplied by its matrix.
  using few_rows_gemm = void(const array& y, bool accumulate, const array& x,
                             std::span<const weight_data> weights, const dispatch* experts);

  explicit decoding_state(few_rows_gemm* gemm) : multiply(gemm) {}

  /// Null unless `pass` decodes. A pass that records a graph never does, so no node holds this.
  static decoding_state* of(const pass_context& pass) {
    return recording() ? nullptr : pass.decoding;
  }

  /// The arrays that `make()` returns, which is called again only after a source was written. It is
  /// always called without a `state`, and for borrowed memory, whose writes are not counted.
  template <class Make>
  static std::vector<array> cached(decoding_state* state, const adapter_key& key, Make make) {
    const auto borrowed = [](const auto& source) { return source->borrowed(); };
    if (state == nullptr || std::ranges::any_of(key.sources_, borrowed)) return make();
    auto& entries = state->entries_;
    if (const auto found = entries.find(key.words_);
        found != entries.end() && found->second.valid())
      return found->second.result;
    std::erase_if(entries, [](const auto& each) { return !each.second.valid(); });
    entry made{make(), {}};
    for (const auto& source : key.sources_) made.sources.emplace_back(source, source->version());
    return entries.emplace(key.words_, std::move(made)).first->second.result;
  }

  /// The device memory of the cached adapters.
  std::size_t bytes() const {
    std::size_t sum = 0;
    for (const auto& each : entries_) {
      for (const array& held : each.second.result) sum += held.memory->bytes();
    }
    return sum;
  }

  /// A pointer, so that a program that only trains compiles none of its kernels.
  few_rows_gemm* multiply;

 private:
  struct entry {
    std::vector<array> result;
    std::vector<std::pair<std::weak_ptr<storage>, u64>> sources;  ///< with their versions

    bool valid() const {
      return std::ranges::all_of(sources, [](const auto& source) {
        const auto memory = source.first.lock();
        return memory && memory->version() == source.second;
      });
    }
  };

  std::map<std::vector<i64>, entry> entries_;
};

/// The `few_rows_gemm` that `decoding` installs.
BERTH_LAZY void multiply_few_rows(const array& y, bool accumulate, const array& x,
                                  std::span<const weight_data> weights, const dispatch* experts);

}  // namespace berth::detail
