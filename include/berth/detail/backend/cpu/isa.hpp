// Hot loops are compiled for several instruction sets, and the processor picks one at run time, so
// users need no -march flag.
#pragma once

#include <berth/base/detail/environment.hpp>
#include <berth/base/element.hpp>

#include <cstdint>
#include <type_traits>

#ifdef __x86_64__
#define BERTH_AVX2 [[gnu::target("avx2,fma")]]
#define BERTH_AVX512 [[gnu::target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]]
#else
#define BERTH_AVX2
#define BERTH_AVX512
#endif

namespace berth::detail {

/// Each includes those before it. The last has no loops of its own: it lets AVX-512's loops use the
/// bf16 dot product.
enum class cpu_isa : std::uint8_t { baseline, avx2, avx512, avx512_bf16 };

template <cpu_isa Isa>
using isa_constant = std::integral_constant<cpu_isa, Isa>;

inline cpu_isa isa_of_processor() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return cpu_isa::baseline;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return cpu_isa::avx2;
  }
  return __builtin_cpu_supports("avx512bf16") ? cpu_isa::avx512_bf16 : cpu_isa::avx512;
#else
  return cpu_isa::baseline;
#endif
}

/// The widest instruction set that `BERTH_CPU_ISA` allows.
inline cpu_isa isa_limit() {
  const std::string_view name = environment("BERTH_CPU_ISA");
  if (name.empty() || name == "avx512_bf16") return cpu_isa::avx512_bf16;
  if (name == "avx512") return cpu_isa::avx512;
  if (name == "avx2") return cpu_isa::avx2;
  require(name == "baseline", "environment: BERTH_CPU_ISA is '", name,
          "', not baseline, avx2, avx512 or avx512_bf16");
  return cpu_isa::baseline;
}

/// The instruction set in use. It throws for a bad limit, so a CPU device calls it when it opens.
inline cpu_isa host_isa() {
  static const cpu_isa chosen = smaller(isa_of_processor(), isa_limit());
  return chosen;
}

/// Whether berth's own loops multiply operands of this type as bf16, and not as floats.
inline bool multiplies_bf16(dtype type) {
  return type == dtype::bf16 && host_isa() == cpu_isa::avx512_bf16;
}

/// A header-only build omits AVX-512: a third copy of every loop would slow each file's compile.
#ifdef BERTH_PREBUILT
constexpr cpu_isa widest_loops = cpu_isa::avx512;
#else
constexpr cpu_isa widest_loops = cpu_isa::avx2;
#endif

template <class Body>
BERTH_AVX2 [[gnu::flatten, gnu::noinline]] void run_with_avx2(const Body& body) {
  body(isa_constant<cpu_isa::avx2>{});
}

template <class Body>
BERTH_AVX512 [[gnu::flatten, gnu::noinline]] void run_with_avx512(const Body& body) {
  body(isa_constant<cpu_isa::avx512>{});
}

/// Calls `body(isa_constant)`, inlined into a function for the widest instruction set that the
/// processor has, up to `Widest`. The caller guarantees `Narrowest`.
template <cpu_isa Widest, cpu_isa Narrowest = cpu_isa::baseline, class Body>
void with_host_isa(const Body& body) {
  if constexpr (Narrowest >= cpu_isa::avx512) {
    run_with_avx512(body);
  } else {
#ifdef __x86_64__
    if constexpr (Widest >= cpu_isa::avx512) {
      if (host_isa() >= cpu_isa::avx512) return run_with_avx512(body);
    }
    if (host_isa() >= cpu_isa::avx2) return run_with_avx2(body);
#endif
    body(isa_constant<cpu_isa::baseline>{});
  }
}

}  // namespace berth::detail
