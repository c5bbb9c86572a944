// Hashes of every byte that a run trains on. Checkpoints record them, so no release may change
// their values.
#pragma once

#include <berth/io/dataset.hpp>
#include <berth/io/detail/json.hpp>
#include <berth/models/model_weights.hpp>

#include <atomic>
#include <future>

#if !__has_include(<xxhash.h>)
#error "berth/train/ needs xxHash's header; on Debian and Ubuntu, install libxxhash-dev"
#endif
#ifndef XXH_INLINE_ALL
#define XXH_INLINE_ALL  // so that there is nothing to link
#endif
// Below -O3, GCC leaves XXH3's inner loop rolled, which halves its speed.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__NVCC__)
#pragma GCC push_options
#pragma GCC optimize("O3")
#include <xxhash.h>
#pragma GCC pop_options
#else
#include <xxhash.h>
#endif

namespace berth::detail {

inline u64 xxh3(u64 seed, std::string_view bytes) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

template <class T>
u64 xxh3_of(u64 seed, std::span<const T> values) {
  return XXH3_64bits_withSeed(values.data(), values.size_bytes(), seed);
}

/// A sum over the tensors, so that their order and their files do not matter.
inline u64 hash_tensors(const checkpoint& source, const std::atomic<bool>& cancelled, int part = 0,
                        int parts = 1) {
  u64 sum = 0, own = 0;
  std::string current;
  source.scan(
      [&](std::string_view tensor, std::string_view piece) {
        if (tensor != current) {
          current = tensor;
          sum += std::exchange(own, xxh3(0, tensor));
        }
        own = xxh3(own, piece);
        return !cancelled;
      },
      part, parts);
  return sum + own;
}

/// What `token_dataset::fingerprint` leaves out: the sequences' other keys, and the images' bytes.
inline u64 hash_extras_and_images(const token_dataset& rows, const std::atomic<bool>& cancelled) {
  u64 hash = 0;
  std::map<std::string_view, u64> files;
  for (std::size_t i = 0; i < rows.size() && !cancelled; ++i) {
    hash = xxh3(hash, rows.extras(i).dump());
    for (const row_image& each : rows[i].images) {
      if (each.file.empty()) {
        hash = xxh3_of<std::uint8_t>(hash, each.load()->rgb);
        continue;
      }
      if (!files.contains(each.file)) {
        const input_file file(each.file);
        files[each.file] = xxh3(0, file.read(0, file.size()));
      }
      hash = xxh3_of<u64>(hash, {&files[each.file], 1});
    }
  }
  return hash;
}

/// Reads the files on a thread of its own, while the model is planned and loaded.
class content_hashes {
 public:
  struct values {
    u64 model = 0, data = 0;
  };

  /// Both references must outlive this. It reads only one part of the model's tensors.
  content_hashes(const model_weights& weights, const token_dataset& rows, int part, int parts)
      : weights_(&weights), pending_(std::async(std::launch::async, [this, &rows, part, parts] {
          values found{.data = hash_extras_and_images(rows, cancelled_)};
          if (const auto& source = weights_->source())
            found.model = hash_tensors(*source, cancelled_, part, parts);
          return found;
        })) {}
  content_hashes(const content_hashes&) = delete;
  content_hashes& operator=(const content_hashes&) = delete;
  ~content_hashes() { cancelled_ = true; }

  /// Waits, and throws what reading has thrown. `add_parts` sums a hash over the parts.
  values get(const std::function<u64(u64)>& add_parts) const {
    values found = pending_.get();
    found.model = add_parts(found.model);
    if (const auto& images = weights_->config().images)
      found.model = xxh3_of<float>(xxh3_of<float>(found.model, images->mean), images->deviation);
    return found;
  }

 private:
  const model_weights* weights_;
  std::atomic<bool> cancelled_ = false;
  std::shared_future<values> pending_;
};

}  // namespace berth::detail
