// GEMM on CPU devices by oneDNN 2.6 or 3, which multiplies bf16 as bf16 and sums in float.
#pragma once

#include <berth/base/detail/environment.hpp>
#include <berth/detail/backend/cpu/thread_pool.hpp>
#include <berth/detail/backend/records.hpp>

#include <oneapi/dnnl/dnnl.hpp>

#include <dlfcn.h>

#include <map>
#include <tuple>

namespace berth::detail {

/// One thread's oneDNN state. A device distributes a GEMM's tiles over its own thread pool, so that
/// it keeps to its share of the cores.
class onednn_gemm {
 public:
  /// The back end's `multiply_tile`.
  static bool multiply_tile(const gemm_call& call) try {
    thread_local onednn_gemm own;
    if (!own.enabled_) return false;
    if (call.a.data.type == dtype::bf16) return own.multiply_bf16(call);
    if (call.a.data.type != dtype::f32) return false;
    // Unlike a primitive, this generates no code for each new shape.
    const auto orientation = [](const gemm_operand& x) { return x.transposed ? 'T' : 'N'; };
    dnnl::error::wrap_c_api(
        dnnl_sgemm(orientation(call.a), orientation(call.b), call.m, call.n, call.k, call.alpha,
                   call.a.data.as<float>(), call.a.stride, call.b.data.as<float>(), call.b.stride,
                   call.beta, call.c.data.as<float>(), call.c.stride),
        "dnnl_sgemm failed");
    return true;
  } catch (const dnnl::error& error) {
    fail<device_error>("matmul: oneDNN failed with status ", static_cast<int>(error.status), " on ",
                       call.m, " x ", call.k, " times ", call.k, " x ", call.n, ": ", error.what());
  }

 private:
  /// A primitive and its arguments. It has neither if oneDNN has no fast kernel for the call.
  struct plan {
    dnnl::matmul primitive;
    std::unordered_map<int, dnnl::memory> arguments;
    i64 scratch_bytes = 0;
  };
  using plan_key = std::tuple<i64, i64, i64, i64, i64, i64, bool, bool, dtype, u32, u32>;

  /// Bounds the cache. A step has a few dozen shapes, which change with its token count.
  static constexpr std::size_t max_plans = 128;

  /// Makes OpenMP single-threaded for this thread. The function is looked up dynamically, since a
  /// runtime linked here might not be the one that oneDNN uses.
  onednn_gemm() {
    if (void* set_threads = dlsym(RTLD_DEFAULT, "omp_set_num_threads"))
      reinterpret_cast<void (*)(int)>(set_threads)(1);
  }

  /// On older processors oneDNN emulates bf16, which is slower than widening it.
  static bool has_bf16_instructions() {
    const auto wanted = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_bf16);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
  }

  /// oneDNN's cache of primitives serves all threads only if they have one engine.
  static const dnnl::engine& engine() {
    static const dnnl::engine shared(dnnl::engine::kind::cpu, 0);
    return shared;
  }

  static dnnl::memory::desc layout_of(const gemm_operand& x, i64 rows, i64 columns) {
    using type = dnnl::memory::data_type;
    return {{rows, columns},
            x.data.type == dtype::f32 ? type::f32 : type::bf16,
            x.transposed ? dnnl::memory::dims{1, x.stride} : dnnl::memory::dims{x.stride, 1}};
  }

  static plan make_plan(const gemm_call& call) {
    const auto a = layout_of(call.a, call.m, call.k);
    const auto b = layout_of(call.b, call.k, call.n);
    const auto c = layout_of(call.c, call.m, call.n);
    dnnl::post_ops scaling;
#if DNNL_VERSION_MAJOR < 3
    if (call.alpha != 1) scaling.append_eltwise(1, dnnl::algorithm::eltwise_linear, call.alpha, 0);
#else
    if (call.alpha != 1) scaling.append_eltwise(dnnl::algorithm::eltwise_linear, call.alpha, 0);
#endif
    if (call.beta != 0) scaling.append_sum(call.beta);
    dnnl::primitive_attr attributes;
    attributes.set_post_ops(scaling);
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR < 3
    const dnnl::matmul::primitive_desc found({a, b, c}, attributes, engine(), /*allow_empty=*/true);
#else
    const dnnl::matmul::primitive_desc found(engine(), a, b, c, attributes, /*allow_empty=*/true);
#endif
    if (!found || std::string_view(found.impl_info_str()).starts_with("ref")) return {};
    const auto unbound = [](const dnnl::memory::desc& layout) {
      return dnnl::memory(layout, engine(), nullptr);
    };
    return {dnnl::matmul(found),
            {{DNNL_ARG_SRC, unbound(a)},
             {DNNL_ARG_WEIGHTS, unbound(b)},
             {DNNL_ARG_DST, unbound(c)},
             {DNNL_ARG_SCRATCHPAD, unbound(found.scratchpad_desc())}},
            static_cast<i64>(found.scratchpad_desc().get_size())};
  }

  const plan& plan_for(const gemm_call& call) {
    const plan_key key(call.m, call.n, call.k, call.a.stride, call.b.stride, call.c.stride,
                       call.a.transposed, call.b.transposed, call.c.data.type,
                       same_bits<u32>(call.alpha), same_bits<u32>(call.beta));
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == max_plans) plans_.clear();
    return plans_.emplace(key, make_plan(call)).first->second;
  }

  bool multiply_bf16(const gemm_call& call) {
    if (!takes_bf16_) return false;
    const auto& [primitive, arguments, scratch_bytes] = plan_for(call);
    if (!primitive) return false;
    arguments.at(DNNL_ARG_SRC).set_data_handle(call.a.data.data);
    arguments.at(DNNL_ARG_WEIGHTS).set_data_handle(call.b.data.data);
    arguments.at(DNNL_ARG_DST).set_data_handle(call.c.data.data);
    arguments.at(DNNL_ARG_SCRATCHPAD).set_data_handle(thread_scratch<onednn_gemm>(scratch_bytes));
    primitive.execute(stream_, arguments);
    stream_.wait();
    return true;
  }

  bool enabled_ = environment_number("BERTH_ONEDNN", 1) != 0;
  bool takes_bf16_ = has_bf16_instructions();
  dnnl::stream stream_{engine()};
  std::map<plan_key, plan> plans_;
};

}  // namespace berth::detail
