// When activation checkpointing runs a block again, nothing reads its result. If a sublayer's
// output projection gives that result, the sublayer skips this final GEMM, and records only the
// graph.
#pragma once

#include <berth/base/detail/config.hpp>
#include <berth/tensor/detail/variable.hpp>

namespace berth::detail {

/// Scoped counter of the sublayers that offer to skip their final GEMM.
class final_gemm {
 public:
  /// The sublayer of that number is told to skip it.
  explicit final_gemm(std::optional<int> skipped = {}) : skipped_(skipped) {}

  /// Returns `run(only_graph)`.
  template <class Run>
  static variable offer(Run run) {
    final_gemm* watch = pass_context::current().skippable;
    if (watch == nullptr) return run(false);
    const bool skips = ++watch->offers_ == watch->skipped_;
    variable result = run(skips);
    watch->latest_ = result.value.memory;
    if (skips) watch->uncomputed_ = result.origin;
    return result;
  }

  /// The number of the layer whose memory `result` has, if that was the last one to offer.
  BERTH_LAZY std::optional<int> maker_of(const variable& result) const {
    return latest_.lock() == result.value.memory ? std::optional(offers_) : std::nullopt;
  }

  /// Whether no node that leads to `result` can have read the elements that were not computed.
  bool harmless_to(const variable& result) const {
    return !skipped_ || uncomputed_.lock() == result.origin;
  }

 private:
  std::optional<int> skipped_;
  int offers_ = 0;
  std::weak_ptr<storage> latest_;
  std::weak_ptr<node> uncomputed_;
  scoped_value<final_gemm*> scope_{pass_context::current().skippable, this};
};

}  // namespace berth::detail
