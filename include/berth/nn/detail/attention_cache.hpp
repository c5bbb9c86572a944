// A key-value cache with its device erased.
#pragma once

#include <berth/detail/backend/attention.hpp>
#include <berth/nn/detail/erased.hpp>

#include <span>

namespace berth {

struct cache_plan;

namespace detail {

/// An interface, so that a program that only trains compiles none of its kernels.
class attention_cache {
 public:
  virtual ~attention_cache() = default;

  /// Stores k and v. After the prompts it also writes `out`, and returns true. Within the prompts,
  /// attention needs no cache, and is left to the caller.
  virtual bool take(const attention_arrays& data, std::span<const token_counts> rows,
                    const attention_rule& rule) = 0;

  virtual void keep(std::span<const i64> sequences) = 0;
  virtual std::shared_ptr<attention_cache> copied_to(device& place) const = 0;
  virtual std::size_t bytes() const = 0;
  virtual i64 calls() const = 0;  ///< of `take`
};

/// Defined in cache.inl.
std::shared_ptr<attention_cache> make_cache(device& place, const cache_plan& plan);

/// Defined in attention.inl. `cache` may be null.
variable attend_with_cache(const variable& q, const variable& k, const variable& v,
                           attention_cache* cache, attention_options options);

}  // namespace detail
}  // namespace berth
