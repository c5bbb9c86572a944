// Which attention each cuDNN version supports. It is plain C++, so it is tested without a GPU.
#pragma once

#include <berth/detail/backend/attention.hpp>

namespace berth::detail {

/// `version` is as `cudnnGetVersion` gives it, 91800 for 9.18.0, and `capability` is 90 for sm_90.
inline bool cudnn_takes(std::size_t version, int capability, const attention_kind& kind) {
  const int generation = capability / 10;
  // 9.10.0 and 9.10.1 have known faults in 16-bit attention, for which TransformerEngine refuses
  // them.
  if (generation < 8 || version == 91000 || version == 91001) return false;
  if (kind.type != dtype::bf16 && kind.type != dtype::f16) return false;
  // A softcap would need a graph of its own beside cuDNN's masks, and its window is one-sided.
  const attention_rule& rule = kind.rule;
  if (rule.softcap != 0 || !(rule.scale > 0) || (rule.window > 0 && !rule.causal)) return false;
  if (rule.window > 0 && version < 90200) return false;
  // The front end refuses some bottom-right causal masks, up to 9.9.
  if (rule.causal && kind.crossed && version < 91000) return false;
  if (!kind.ragged)
    return kind.head_size % 8 == 0 && kind.head_size <= (generation == 9 ? 256 : 128);
  // The versions and the largest head are those of PyTorch's varlen_attn. Before 9.18, Hopper's
  // backward pass may read its workspace uninitialised, which a trial run may not reveal. On other
  // GPUs and for other head sizes that pass is missing, or needs the workspace of padded
  // sequences.
  return version >= (kind.one_tile ? 92400 : 91800) && (generation == 9 || generation == 10) &&
         kind.head_size % 16 == 0 && kind.head_size <= 128;
}

}  // namespace berth::detail
