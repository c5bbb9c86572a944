// The CPU's loop for `sort_rows_kernel`. Threads sort segments of a row, which are then merged.
#pragma once

#include <berth/detail/backend/cpu/skeleton.hpp>
#include <berth/detail/backend/kernels/sort.hpp>

#include <algorithm>
#include <numeric>

namespace berth::detail {

/// A stable sort of at most 2^32 entries, which uses as many at `spare`. It is an LSD radix sort,
/// several times faster than std::stable_sort, and skips the digits in which no keys differ.
BERTH_LAZY inline void radix_sort(sort_entry* entries, sort_entry* spare, i64 size) {
  i64 least = entries[0].key, most = least;
  for (i64 at = 1; at < size; ++at) {
    least = smaller(least, entries[at].key);
    most = larger(most, entries[at].key);
  }
  const auto above_least = [least](i64 key) {
    return static_cast<u64>(key) - static_cast<u64>(least);
  };
  const int bits = size < 4096 ? 8 : 11;
  const u32 bins = 1U << bits;
  sort_entry *from = entries, *to = spare;
  for (int shift = 0; shift < 64 && above_least(most) >> shift != 0; shift += bits) {
    const auto digit = [&](i64 at) { return above_least(from[at].key) >> shift & (bins - 1); };
    u32 next[1 << 11];
    std::fill_n(next, bins, 0U);
    for (i64 at = 0; at < size; ++at) ++next[digit(at)];
    std::exclusive_scan(next, next + bins, next, 0U);
    for (i64 at = 0; at < size; ++at) to[next[digit(at)]++] = from[at];
    std::swap(from, to);
  }
  if (from != entries) std::copy_n(from, size, entries);
}

/// Merges the sorted entries before and after `middle`. Unlike std::merge, it does not branch on
/// the comparison, which is unpredictable.
BERTH_LAZY inline void merge_runs(sort_entry* entries, sort_entry* spare, i64 middle, i64 size) {
  std::copy_n(entries, middle, spare);
  const sort_entry *left = spare, *right = entries + middle;
  for (const sort_entry* end = entries + size; left < spare + middle && right < end; ++entries) {
    const bool from_right = right->key < left->key;
    *entries = *std::array{left, right}[from_right ? 1 : 0];
    left += from_right ? 0 : 1;
    right += from_right ? 1 : 0;
  }
  std::copy_n(left, spare + middle - left, entries);
}

template <>
inline void run_on_cpu<sort_rows_kernel>(device& target, const void* erased) {
  constexpr i64 segment = 1 << 18;
  const auto job = *static_cast<const sort_rows_kernel*>(erased);
  const i64 length = job.size.columns;
  const allocation scratch = target.allocate(
      static_cast<std::size_t>(job.size.rows * length) * sizeof(sort_entry), stream_kind::compute);
  for (i64 span = segment; span == segment || span / 2 < length; span *= 2) {
    const i64 spans = divide_up(length, span);
    const auto sort_spans = [=, spare = static_cast<sort_entry*>(scratch.data)](i64 first,
                                                                                i64 last) {
      for (i64 item = first; item < last; ++item) {
        const i64 column = item % spans * span, size = smaller(span, length - column);
        const i64 start = item / spans * length + column;
        sort_entry* own = job.entries + start;
        const auto before = [](const sort_entry& a, const sort_entry& b) {
          return a.key != b.key ? a.key < b.key : a.position < b.position;
        };
        if (span > segment) {
          merge_runs(own, spare + start, smaller(span / 2, size), size);
        } else if (size < 32) {
          std::sort(own, own + size, before);
        } else {
          radix_sort(own, spare + start, size);
        }
      }
    };
    static_cast<cpu_device&>(target).enqueue_ranges(job.size.rows * spans, smaller(span, length),
                                                    sort_spans);
  }
  target.deallocate(scratch, {});
}

}  // namespace berth::detail
