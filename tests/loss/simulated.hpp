// What the loss tests ask of the CUDA runtime where it is simulated.
#pragma once

#include <doctest/doctest.h>

// Null in a program that has the real runtime, or none.
namespace simulator {
[[gnu::weak]] long host_waits();
[[gnu::weak]] bool has_wgmma();
[[gnu::weak]] long wgmma_count();
}  // namespace simulator

namespace testing {

inline bool is_simulated() { return &simulator::host_waits != nullptr; }

/// The portable kernel gives the same results as Hopper's, so only a count tells which one ran.
class wgmma_watch {
 public:
  /// On simulated sm_90a GPUs, checks that Hopper's kernel has run since the watch was made.
  void check_that_it_ran() const {
    if (is_simulated() && simulator::has_wgmma()) CHECK(simulator::wgmma_count() > before_);
  }

 private:
  long before_ = is_simulated() ? simulator::wgmma_count() : 0;
};

}  // namespace testing
