// Reads the tensors of one safetensors file onto a device.
#pragma once

#include <berth/detail/backend/array.hpp>
#include <berth/detail/backend/cpu/convert.hpp>
#include <berth/detail/math/scalar.hpp>
#include <berth/io/detail/header.hpp>
#include <berth/io/detail/shared_reading.hpp>

#include <cmath>
#include <limits>

namespace berth::detail {

/// An open file whose header has been checked.
struct tensor_file {
  BERTH_LAZY explicit tensor_file(const std::filesystem::path& path) : file(path) {
    const std::size_t length =
        header_length(file.read(0, smaller<std::size_t>(file.size(), 32)), file.size(), path);
    data_start = 8 + length;
    header = parse_header(file.read(8, length), file.size() - data_start, path);
  }

  input_file file;
  std::size_t data_start = 0;
  file_header header;
};

/// Progress callback, which gets the number of bytes just read.
using read_listener = std::function<void(std::size_t)>;

/// A tensor in a file that is open.
struct stored_tensor : safetensors_entry {
  const tensor_file* source = nullptr;
  std::string_view name;
  /// For a strided shard: `run` bytes are read, then `gap` bytes are skipped, and so on.
  std::size_t run = 0, gap = 0;

  explicit operator bool() const { return source != nullptr; }
  std::string label() const { return text(source->file.path(), ": ", printable(name)); }
  bool floating() const {
    return dtype == "F32" || dtype == "BF16" || dtype == "F16" || dtype == "F64" ||
           dtype == "F8_E8M0";
  }

  void read(void* to, std::size_t from, std::size_t count) const {
    if (gap == 0) return source->file.read(to, source->data_start + offset + from, count);
    for (std::size_t done = 0, now = 0; done < count; done += now) {
      const std::size_t at = from + done;
      now = smaller(run - at % run, count - done);
      source->file.read(static_cast<char*>(to) + done,
                        source->data_start + offset + at + at / run * gap, now);
    }
  }

  std::string raw() const { return source->file.read(source->data_start + offset, bytes); }

  /// The same bytes as a list of U8.
  stored_tensor as_bytes() const { return {{"U8", {bytes}, offset, bytes}, source, name}; }

  stored_tensor rows(i64 first, i64 count) const {
    const std::size_t row = bytes / static_cast<std::size_t>(shape[0]);
    stored_tensor part = *this;
    part.shape[0] = count;
    part.offset += (gap == 0 ? row : row / run * (run + gap)) * static_cast<std::size_t>(first);
    part.bytes = row * static_cast<std::size_t>(count);
    return part;
  }

  /// A shard of this tensor, which must be unsharded and have as many elements as `own.whole`.
  stored_tensor cut(const region& own) const {
    stored_tensor part = *this;
    part.shape = own.axis == region::flat ? berth::shape{own.whole.elements()} : own.whole;
    const int axis = larger(own.axis, 0);
    const auto length = static_cast<std::size_t>(std::exchange(part.shape[axis], own.count));
    if (bytes == 0) return part;
    const auto runs = static_cast<std::size_t>(axes(part.shape, 0, axis).elements());
    const std::size_t slice = bytes / runs / length;
    part.offset += slice * static_cast<std::size_t>(own.first);
    part.run = slice * static_cast<std::size_t>(own.count);
    part.gap = runs > 1 && part.run > 0 ? slice * length - part.run : 0;
    part.bytes = runs * part.run;
    return part;
  }
};

/// Throws if a finite value would become infinite. The length is a multiple of 64.
BERTH_LAZY inline void require_f16_range(const stored_tensor& from,
                                         const std::vector<float>& values) {
  const float* found = first_beyond<f16>(values.data(), std::ssize(values));
  if (found == nullptr) return;
  fail<file_error>(from.label(), " holds ", *found, ", which does not fit f16; use bf16 or f32");
}

/// A power of two, of which only the exponent is stored.
inline float from_e8m0(std::uint8_t code) {
  return code == 0xFF ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, code - 127);
}

/// Reads `count` elements from `first` on into host memory of another type, in pieces that stay in
/// the processor's cache.
BERTH_LAZY inline void read_converted(view to, const stored_tensor& from, i64 first, i64 count) {
  constexpr i64 piece = 1 << 15;
  const auto known = dtype_named(from.dtype);
  const bool exponents = from.dtype == "F8_E8M0";
  const dtype type = known == dtype::boolean || exponents ? dtype::u8 : known.value_or(dtype::i64);
  const auto room = static_cast<std::size_t>(smaller(piece, count));
  std::vector<i64> raw(room);
  std::vector<float> reals(is_floating(to.type) ? (room + 63) / 64 * 64 : 0);
  for (i64 at = 0; at < count; at += piece) {
    const i64 now = smaller(piece, count - at);
    const view in{raw.data(), type};
    from.read(in.data, static_cast<std::size_t>((first + at) * size_of(type)),
              static_cast<std::size_t>(now * size_of(type)));
    if (!is_floating(to.type)) {
      for (i64 i = 0; i < now; ++i) {
        const auto value = in.get<i64>(i);
        to.set(at + i, value);
        if (to.get<i64>(at + i) != value)
          fail<file_error>(from.label(), " holds ", value, ", which does not fit ", to.type);
      }
      continue;
    }
    float* wide = to.type == dtype::f32 ? to.as<float>() + at : reals.data();
    if (known) read_elements(wide, in, now, 1);
    for (i64 i = 0; !known && i < now; ++i) {
      wide[i] = exponents ? from_e8m0(in.as<std::uint8_t>()[i])
                          : static_cast<float>(same_bits<double>(in.as<i64>()[i]));
    }
    if (to.type == dtype::f16) require_f16_range(from, reals);
    if (to.type != dtype::f32) write_elements(to + at, wide, now, 1);
  }
}

/// A new array of `type`. The bytes go from the file straight into the device's upload buffers.
BERTH_LAZY [[gnu::noinline]] inline array read_array(device& place, dtype type,
                                                     const stored_tensor& from,
                                                     const read_listener& listener = nullptr) {
  if (from.floating() ? !is_floating(type) : !dtype_named(from.dtype))
    fail<file_error>(from.label(), " is ", from.dtype, ", which berth does not convert to ", type);
  const bool same = from.dtype == stored_name(type) && type != dtype::boolean;
  array out = allocate(place, type, from.shape);
  const view target = out.write();
  place.check_operands("upload");
  const i64 count = out.elements();
  const auto size = static_cast<std::size_t>(size_of(type));
  constexpr i64 piece = i64{1} << 25;  // elements between two reports
  const shared_reading* together =
      count >= shared_reading::least_elements ? shared_reading::current() : nullptr;
  const region own = together != nullptr ? together->share(count) : region{{}, 0, 0, count};
  for (i64 at = own.first, end = own.first + own.count; at < end; at += piece) {
    const auto now = static_cast<std::size_t>(smaller(piece, end - at));
    place.upload((target + at).data, now * size,
                 [&](void* to, std::size_t offset, std::size_t bytes) {
                   if (same)
                     return from.read(to, static_cast<std::size_t>(at) * size + offset, bytes);
                   read_converted({to, type}, from, at + static_cast<i64>(offset / size),
                                  static_cast<i64>(bytes / size));
                 });
    if (listener) listener(now * (from.bytes / static_cast<std::size_t>(count)));
  }
  if (together == nullptr) return out;
  together->complete(out);
  if (listener)
    listener(from.bytes -
             from.bytes / static_cast<std::size_t>(count) * static_cast<std::size_t>(own.count));
  return out;
}

}  // namespace berth::detail
