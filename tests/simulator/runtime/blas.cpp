// The part of cuBLAS that berth uses. Matrices are column-major.
#include <cublas_v2.h>

#include <set>
#include <simulator/runtime/blas_gemm.hpp>
#include <simulator/runtime/machine.hpp>

using namespace simulator;

namespace {

struct session {
  int gpu;
  cudaStream_t stream = nullptr;
};

table<cublasHandle_t, session>& sessions() {
  static berth::detail::immortal<table<cublasHandle_t, session>> all;
  return all.value;
}

session& own_session(cublasHandle_t handle) {
  return find_own(sessions(), handle, "cuBLAS handle");
}

template <class Body>
cublasStatus_t blas_call(const char* call, Body body) {
  const cudaError_t status = on_gpu(call, body);
  if (status == cudaErrorMemoryAllocation) return CUBLAS_STATUS_ALLOC_FAILED;
  if (status == cudaErrorNotSupported) return CUBLAS_STATUS_NOT_SUPPORTED;
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

float number_at(const void* address) { return *static_cast<const float*>(address); }

/// A GEMM whose addresses are read when it runs. `live` is what the GPU had at the call.
bool may_use(const matrix& x, int depth, const blocks& live) {
  const bool aligned = x.aligned_to(depth % 8 == 0 ? 16 : (depth % 2 == 0 ? 4 : 2));
  const auto start = reinterpret_cast<std::uintptr_t>(x.data.data);
  const bool inside = std::ranges::any_of(live, [&](const auto& memory) {
    const auto first = reinterpret_cast<std::uintptr_t>(memory->data);
    return memory->usable && start >= first && start + x.bytes() <= first + memory->bytes;
  });
  if (!aligned) report(text(x.name, " is not aligned as cuBLAS needs for a depth of ", depth));
  if (!inside) report(text(x.name, " does not lie in memory of this GPU"));
  return aligned && inside;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
const char* cublasGetStatusName(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return "CUBLAS_STATUS_NOT_SUPPORTED";
  return status == CUBLAS_STATUS_INVALID_VALUE ? "CUBLAS_STATUS_INVALID_VALUE" : "another status";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return blas_call(__func__, [&] {
    count_allocation();
    *handle = add(sessions(), std::make_shared<session>(session{current_gpu}));
  });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return blas_call(__func__, [&] {
    own_session(handle);
    sessions().erase(handle);
  });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t /*mode*/) {
  return blas_call(__func__, [&] { own_session(handle); });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t on) {
  return blas_call(__func__, [&] {
    own_stream(on);
    own_session(handle).stream = on;
  });
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void* alpha, const void* a_data, cudaDataType a_type, int a_leading, long long a_stride,
    const void* b_data, cudaDataType b_type, int b_leading, long long b_stride, const void* beta,
    void* c_data, cudaDataType c_type, int c_leading, long long c_stride, int batches,
    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  return blas_call(__func__, [&] {
    stream& queue = own_stream(own_session(handle).stream);
    const blas_gemm first{matrix("A", a_type, m, k, a_leading, a_form).at(a_data),
                          matrix("B", b_type, k, n, b_leading, b_form).at(b_data),
                          matrix("C", c_type, m, n, c_leading, CUBLAS_OP_N).at(c_data),
                          number_at(alpha), number_at(beta)};
    first.admit(batches, compute);
    expect(batches == 1 || c_stride != 0, "the batch's results overlap");
    task products{.touched = {first.a.checked_memory(batches, a_stride),
                              first.b.checked_memory(batches, b_stride),
                              first.c.checked_memory(batches, c_stride)}};
    if (state().runs_kernels) {
      products.work = [=] {
        for (i64 i = 0; i < batches; ++i) {
          blas_gemm{first.a.at(a_data, i * a_stride), first.b.at(b_data, i * b_stride),
                    first.c.at(c_data, i * c_stride), first.alpha, first.beta}
              .run();
        }
      };
    }
    queue.push(std::move(products));
  });
}

cublasStatus_t cublasGemmBatchedEx(cublasHandle_t handle, cublasOperation_t a_form,
                                   cublasOperation_t b_form, int m, int n, int k, const void* alpha,
                                   const void* const a_list[], cudaDataType a_type, int a_leading,
                                   const void* const b_list[], cudaDataType b_type, int b_leading,
                                   const void* beta, void* const c_list[], cudaDataType c_type,
                                   int c_leading, int batches, cublasComputeType_t compute,
                                   cublasGemmAlgo_t /*algorithm*/) {
  return blas_call(__func__, [&] {
    stream& queue = own_stream(own_session(handle).stream);
    const blas_gemm form{
        matrix("A", a_type, m, k, a_leading, a_form), matrix("B", b_type, k, n, b_leading, b_form),
        matrix("C", c_type, m, n, c_leading, CUBLAS_OP_N), number_at(alpha), number_at(beta)};
    form.admit(batches, compute);
    const auto list = [&](const void* const* first) {
      expect(reinterpret_cast<std::uintptr_t>(first) % 16 == 0,
             "a list of pointers is not aligned to 16 bytes");
      return memory_on(current_gpu, static_cast<const void*>(first),
                       static_cast<std::size_t>(batches) * sizeof(void*));
    };
    task products{.touched = {list(a_list), list(b_list), list(c_list)}};
    if (!state().runs_kernels) return queue.push(std::move(products));
    blocks live;
    for (const auto& [address, memory] : state().memory) {
      if (memory->gpu == current_gpu && !memory->returned) live.push_back(memory);
    }
    products.work = [=] {
      if (std::ssize(std::set(c_list, c_list + batches)) < batches) report("two results are one");
      for (int i = 0; i < batches; ++i) {
        const blas_gemm one{form.a.at(a_list[i]), form.b.at(b_list[i]), form.c.at(c_list[i]),
                            form.alpha, form.beta};
        if (may_use(one.a, k, live) && may_use(one.b, k, live) && may_use(one.c, k, live))
          one.run();
      }
    };
    queue.push(std::move(products));
  });
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_form,
                            cublasOperation_t b_form, int m, int n, int k, const void* alpha,
                            const void* a_data, cudaDataType a_type, int a_leading,
                            const void* b_data, cudaDataType b_type, int b_leading,
                            const void* beta, void* c_data, cudaDataType c_type, int c_leading,
                            cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return cublasGemmStridedBatchedEx(handle, a_form, b_form, m, n, k, alpha, a_data, a_type,
                                    a_leading, 0, b_data, b_type, b_leading, 0, beta, c_data,
                                    c_type, c_leading, 0, 1, compute, algorithm);
}
// NOLINTEND(readability-identifier-naming)
