// Adapters in the form that GEMMs take, kept while decoding so that no token prepares them again.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/detail/backend/array.hpp>

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

namespace berth::detail {

/// While one exists, it serves this thread's calls of `get`.
class adapter_cache {
 public:
  /// All that a result depends on.
  class key {
   public:
    /// `kind` is a string literal that tells one function's results from another's.
    explicit key(const char* kind) : words_{std::bit_cast<i64>(kind)} {}

    key& add(i64 setting) {
      words_.push_back(setting);
      return *this;
    }
    key& add(dtype type) { return add(static_cast<i64>(type)); }
    key& add(float scale) { return add(i64{std::bit_cast<std::int32_t>(scale)}); }
    key& add(const array& source) {
      sources_.push_back(source.memory);
      for (int axis = 0; axis < source.rank(); ++axis)
        add(source.extents[axis]).add(source.strides[axis]);
      return add(static_cast<i64>(source.memory->serial())).add(source.offset);
    }

   private:
    friend class adapter_cache;

    std::vector<i64> words_;
    std::vector<std::shared_ptr<storage>> sources_;
  };

  using arrays = std::vector<array>;

  static bool active() { return innermost() != nullptr; }

  /// The result of `make()`, which is called again only once a source has been written. Without a
  /// cache it is always called, as it is for borrowed memory, whose writes are not counted.
  template <class Make>
  static arrays get(const key& wanted, Make make) {
    const auto borrowed = [](const auto& source) { return source->borrowed(); };
    if (!active() || std::ranges::any_of(wanted.sources_, borrowed)) return make();
    auto& entries = innermost()->entries_;
    if (const auto found = entries.find(wanted.words_);
        found != entries.end() && found->second.valid())
      return found->second.result;
    std::erase_if(entries, [](const auto& each) { return !each.second.valid(); });
    entry made{make(), {}};
    for (const auto& source : wanted.sources_) made.sources.emplace_back(source, source->version());
    return entries.emplace(wanted.words_, std::move(made)).first->second.result;
  }

  /// The device memory that this thread's cache holds. It must have one.
  static std::size_t bytes() {
    std::size_t sum = 0;
    for (const auto& each : innermost()->entries_) {
      for (const array& held : each.second.result) sum += held.memory->bytes();
    }
    return sum;
  }

 private:
  struct entry {
    arrays result;
    std::vector<std::pair<std::weak_ptr<storage>, u64>> sources;  ///< with their versions

    bool valid() const {
      return std::ranges::all_of(sources, [](const auto& source) {
        const auto memory = source.first.lock();
        return memory && memory->version() == source.second;
      });
    }
  };

  BERTH_SHARED static adapter_cache*& innermost() {
    thread_local adapter_cache* cache = nullptr;
    return cache;
  }

  std::map<std::vector<i64>, entry> entries_;
  scoped_value<adapter_cache*> scope_{innermost(), this};
};

}  // namespace berth::detail
