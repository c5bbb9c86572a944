// Makes GPUs available to the program.
#pragma once

#include <berth/backend/cuda/device.cuh>

namespace berth::detail {

inline bool register_runtime() {
  cuda_backend().count = count_cards;
  cuda_backend().card_of = card_holding;
  cuda_backend().open = [](int card, int ordinal) -> std::unique_ptr<gpu_device> {
    return std::make_unique<cuda_device>(card, ordinal);
  };
  return true;
}

inline const bool cuda_runtime = register_runtime();

}  // namespace berth::detail
