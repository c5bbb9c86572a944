// Hashes of a model's files. Training checkpoints record them, so their values must never change.
#pragma once

#include <berth/detail/math/random.hpp>
#include <berth/io/detail/reader.hpp>

#include <cstring>

namespace berth::detail {

/// Takes the bytes as 64-bit words, the last one filled with zeros.
inline u64 hash_words(u64 hash, std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    u64 word = 0;
    std::memcpy(&word, &bytes[at], smaller<std::size_t>(8, bytes.size() - at));
    hash = scramble(hash + word);
  }
  return hash;
}

inline u64 hash_text(u64 hash, std::string_view letters) {
  return hash_words(random_bits(hash, letters.size()), letters);
}

/// Depends neither on the order of an object's keys nor on how a number is written.
BERTH_LAZY inline u64 hash_json(u64 hash, const nlohmann::json& value) {
  if (value.is_number()) return random_bits(hash, std::bit_cast<u64>(value.get<double>()));
  if (value.is_string()) return hash_text(hash_text(hash, "\""), string_in(value));
  if (!value.is_structured()) return hash_text(hash, value.dump());
  hash = hash_text(hash, value.is_object() ? "{" : "[");
  for (auto item = value.begin(); item != value.end(); ++item)
    hash = hash_json(value.is_object() ? hash_text(hash, item.key()) : hash, *item);
  return hash_text(hash, "]");
}

inline u64 hash_range(u64 hash, const stored_tensor& stored, std::size_t from, std::size_t count) {
  std::string bytes(count, '\0');
  stored.read(bytes.data(), from, count);
  return hash_words(hash, bytes);
}

inline u64 hash_whole(const stored_tensor& stored) {
  constexpr std::size_t piece = 1 << 18;
  u64 hash = stored.bytes;
  for (std::size_t at = 0; at < stored.bytes; at += piece)
    hash = hash_range(hash, stored, at, smaller(piece, stored.bytes - at));
  return hash;
}

/// The name, the type, the shape, and the bytes at the start, in the middle and at the end.
inline u64 hash_sample(const stored_tensor& stored) {
  constexpr std::size_t piece = 1024;
  u64 hash = hash_text(hash_text(0, stored.name), stored.dtype);
  for (int axis = 0; axis < stored.shape.rank(); ++axis)
    hash = random_bits(hash, static_cast<u64>(stored.shape[axis]));
  if (stored.bytes <= 3 * piece) return hash_range(hash, stored, 0, stored.bytes);
  for (const std::size_t at : {std::size_t{0}, (stored.bytes - piece) / 2, stored.bytes - piece})
    hash = hash_range(hash, stored, at, piece);
  return hash;
}

}  // namespace berth::detail
