// The loops that run a kernel on a CPU device.
#pragma once

#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/kernel.hpp>

namespace berth::detail {

/// A team of one CPU thread. Its members are host-and-device only because the kernels are.
template <int Width>
struct cpu_team {
  static constexpr int width = Width;

  BERTH_HOST_DEVICE i64 first() const { return 0; }
  BERTH_HOST_DEVICE i64 step() const { return Width; }
  BERTH_HOST_DEVICE bool leader() const { return true; }

  template <class V, class Combine>
  BERTH_HOST_DEVICE V reduce(V value, Combine /*combine*/) const {
    return value;
  }

  template <class V = float>
  BERTH_HOST_DEVICE pack<V, Width> load(view from, i64 count, std::type_identity_t<V> fill = 0,
                                        i64 stride = 1) const {
#ifdef __CUDA_ARCH__
    return {};
#else
    pack<V, Width> out;
    if (count < Width) out = generate<Width>([fill](int) { return fill; });
    const auto copy = [&](const auto* typed) {
      for (int lane = 0; lane < Width; ++lane) out[lane] = convert<V>(typed[lane]);
    };
    if (!copy_inline<V>(from, count, stride, copy))
      read_elements(out.lanes, from, smaller<i64>(count, Width), stride);
    return out;
#endif
  }

  template <class V>
  BERTH_HOST_DEVICE V element(view from) const {
    V value{};
#ifndef __CUDA_ARCH__
    read_elements(&value, from, 1, 1);
#endif
    return value;
  }

  template <class V>
  BERTH_HOST_DEVICE void store(view to, i64 count, const pack<V, Width>& values,
                               i64 stride = 1) const {
#ifndef __CUDA_ARCH__
    const auto copy = [&]<class Stored>(Stored* typed) {
      for (int lane = 0; lane < Width; ++lane) typed[lane] = convert<Stored>(values[lane]);
    };
    if (!copy_inline<V>(to, count, stride, copy))
      write_elements(to, values.lanes, smaller<i64>(count, Width), stride);
#endif
  }

 private:
  /// Calls `copy` with the typed pointer if `x` is a whole, dense pack of `V` or of bf16.
  template <class V, class Copy>
  [[gnu::always_inline]] static bool copy_inline(view x, i64 count, i64 stride, const Copy& copy) {
    if (count < Width || stride != 1) return false;
    // GCC would inline the plain copy of a longer pack as `rep movs`, which is slower than a call.
    if (Width <= 64 && x.type == dtype_of<V>)
      copy(x.as<V>());
    else if (std::is_same_v<V, float> && x.type == dtype::bf16)
      copy(x.as<bf16>());
    else
      return false;
    return true;
  }
};

/// Runs the items from `first` to `last`: rows of a row kernel, packs of a pack kernel. nvcc's
/// pass for a GPU skips them, since there a kernel's helpers may take only a GPU's packs.
template <class Kernel>
void run_items(const Kernel& shared, i64 first, i64 last) {
#ifndef __CUDA_ARCH__
  const Kernel kernel = shared;  // a local copy cannot alias the tensors
  const cpu_team<host_width_of<Kernel>> team;
  if constexpr (Kernel::by_row) {
    for (i64 row = first; row < last; ++row) kernel(team, row);
  } else {
    const i64 packs = divide_up(kernel.extent().columns, team.width);
    for (i64 item = first, row = first / packs, at = first % packs; item < last; ++item) {
      kernel(team, row, at * team.width);
      if (++at == packs) {
        at = 0;
        ++row;
      }
    }
  }
#endif
}

template <class Kernel>
void run_on_cpu(device& target, const void* erased) {
  const Kernel& kernel = *static_cast<const Kernel*>(erased);
  const grid size = kernel.extent();
  const i64 items =
      Kernel::by_row ? size.rows : size.rows * divide_up(size.columns, host_width_of<Kernel>);
  const i64 cost = (Kernel::by_row ? size.columns : host_width_of<Kernel>)*size.depth;
  static_cast<cpu_device&>(target).enqueue_ranges(items, cost, [kernel](i64 first, i64 last) {
    const auto loop = [&](auto /*isa*/) { run_items(kernel, first, last); };
    if constexpr (requires { Kernel::widest_isa; })
      with_host_isa<Kernel::widest_isa, Kernel::narrowest_isa>(loop);
    else
      with_host_isa<widest_loops>(loop);
  });
}

}  // namespace berth::detail
