// What the kernels of recurrent layers know of packed sequences, and of a generation's states.
#pragma once

#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

/// Packed sequences, each cut into chunks from its own start. Without the lists, as in a decoding
/// step, each token is a sequence.
struct sequence_table {
  static constexpr int chunk_size = 64;
  const int* positions;     ///< [tokens + 1]: within the token's sequence, and then 0
  const int* chunk_starts;  ///< [chunks + 1]: tokens
  const int* first_chunks;  ///< [sequences + 1]
  i64 tokens, chunks, sequences;

  BERTH_HOST_DEVICE int position(i64 token) const {
    return positions != nullptr ? positions[token] : 0;
  }
  BERTH_HOST_DEVICE i64 first_token(i64 chunk) const {
    return positions != nullptr ? chunk_starts[chunk] : chunk;
  }
  BERTH_HOST_DEVICE i64 first_chunk(i64 sequence) const {
    return positions != nullptr ? first_chunks[sequence] : sequence;
  }
};

/// Where sequences leave their float states. A prefill starts from zeros, and leaves a copy for
/// each sample. A decoding step resumes from its slot.
struct state_slots {
  float* first = nullptr;        ///< null in training
  const int* resumed = nullptr;  ///< in a step, each sequence's slot
  i64 size = 0;                  ///< of one slot
  i64 copies = 0;

  BERTH_HOST_DEVICE view of(i64 sequence, i64 copy = 0) const {
    return {first + size * (resumed != nullptr ? resumed[sequence] : sequence * copies + copy),
            dtype::f32};
  }
};

}  // namespace berth::detail
