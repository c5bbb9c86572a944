// GEMM through cuBLAS.
#pragma once

#include <berth/detail/backend/cuda/stream.cuh>

#include <cublas_v2.h>

namespace berth::detail {

/// One device's handle, made at its first GEMM.
class cuda_gemm {
 public:
  void operator()(stream_ref stream, const gemm_call& call) {
    check(*stream.gpu, name_of(call), queue(stream, call));
  }

  /// Returns false, instead of throwing, if cuBLAS has no kernel for this GEMM on this GPU.
  bool attempt(stream_ref stream, const gemm_call& call) {
    const cublasStatus_t status = queue(stream, call);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
      return false;
    check(*stream.gpu, name_of(call), status);
    return true;
  }

 private:
  static const char* name_of(const gemm_call& call) {
    if (call.addresses != nullptr) return "cublasGemmBatchedEx";
    return call.batch == 1 ? "cublasGemmEx" : "cublasGemmStridedBatchedEx";
  }

  cublasStatus_t queue(stream_ref stream, const gemm_call& call) {
    const cuda_gpu& gpu = *stream.gpu;
    const std::scoped_lock lock(mutex_);
    if (!handle_) open(gpu);
    if (stream_ != stream.handle) {
      run(gpu, "cublasSetStream", [&] { return cublasSetStream(handle_.get(), stream.handle); });
      stream_ = stream.handle;
    }
    // cuBLAS is column-major, so it sees the transposes and is asked for c' = b' * a'.
    const auto narrow = [](i64 value) { return static_cast<int>(value); };
    const gemm_operand &a = call.a, &b = call.b, &c = call.c;
    return status_of(gpu, name_of(call), [&] {
      if (call.addresses != nullptr) {
        const i64 list = gemm_call::list_stride(call.batch, false);
        return cublasGemmBatchedEx(handle_.get(), operation_of(b), operation_of(a), narrow(call.n),
                                   narrow(call.m), narrow(call.k), &call.alpha,
                                   call.addresses + list, type_of(b), narrow(b.stride),
                                   call.addresses, type_of(a), narrow(a.stride), &call.beta,
                                   call.addresses + 2 * list, type_of(c), narrow(c.stride),
                                   narrow(call.batch), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
      }
      // A batch of one need not get the kernel that the plain call gets.
      if (call.batch == 1) {
        return cublasGemmEx(handle_.get(), operation_of(b), operation_of(a), narrow(call.n),
                            narrow(call.m), narrow(call.k), &call.alpha, b.data.data, type_of(b),
                            narrow(b.stride), a.data.data, type_of(a), narrow(a.stride), &call.beta,
                            c.data.data, type_of(c), narrow(c.stride), CUBLAS_COMPUTE_32F,
                            CUBLAS_GEMM_DEFAULT);
      }
      return cublasGemmStridedBatchedEx(
          handle_.get(), operation_of(b), operation_of(a), narrow(call.n), narrow(call.m),
          narrow(call.k), &call.alpha, b.data.data, type_of(b), narrow(b.stride), b.batch_stride,
          a.data.data, type_of(a), narrow(a.stride), a.batch_stride, &call.beta, c.data.data,
          type_of(c), narrow(c.stride), c.batch_stride, narrow(call.batch), CUBLAS_COMPUTE_32F,
          CUBLAS_GEMM_DEFAULT);
    });
  }

  static cublasOperation_t operation_of(const gemm_operand& x) {
    return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  }

  static cudaDataType type_of(const gemm_operand& x) {
    if (x.data.type == dtype::f32) return CUDA_R_32F;
    return x.data.type == dtype::bf16 ? CUDA_R_16BF : CUDA_R_16F;
  }

  /// Throws only for a GPU that cannot be made current, or has no memory left.
  template <class Work>
  static cublasStatus_t status_of(const cuda_gpu& gpu, const char* what, Work work) {
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    gpu.call(what, [&] {
      status = work();
      if (status != CUBLAS_STATUS_SUCCESS) cudaGetLastError();
      return status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
    });
    return status;
  }

  static void check(const cuda_gpu& gpu, const char* what, cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS)
      fail<device_error>(what, " failed on ", gpu.name(), ": ", cublasGetStatusName(status));
  }

  template <class Work>
  static void run(const cuda_gpu& gpu, const char* what, Work work) {
    check(gpu, what, status_of(gpu, what, work));
  }

  void open(const cuda_gpu& gpu) {
    cublasHandle_t handle = nullptr;
    run(gpu, "cublasCreate", [&] { return cublasCreate(&handle); });
    decltype(handle_) fresh(handle, {gpu.index()});
    // No TF32, and split-K partial sums stay in float.
    run(gpu, "cublasSetMathMode", [&] {
      return cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    });
    handle_ = std::move(fresh);
  }

  std::mutex mutex_;
  owned<cublasHandle_t, cublasDestroy> handle_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace berth::detail
