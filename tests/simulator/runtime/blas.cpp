// The part of cuBLAS that berth uses. Matrices are column-major.
#include <berth/base/view.hpp>

#include <cublas_v2.h>

#include <simulator/runtime/machine.hpp>

using namespace simulator;
using berth::dtype;
using berth::detail::i64;
using berth::detail::view;

namespace {

struct session {
  int card;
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
  const cudaError_t status = on_card(call, body);
  if (status == cudaErrorMemoryAllocation) return CUBLAS_STATUS_ALLOC_FAILED;
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

/// A batch of [rows, columns] operands, each stored as it is or transposed.
struct matrix {
  view data;
  i64 rows, columns, leading, batch_stride;
  bool transposed;

  i64 offset(i64 batch, i64 row, i64 column) const {
    return batch * batch_stride + (transposed ? row * leading + column : column * leading + row);
  }

  std::shared_ptr<block> checked_memory(const char* name, i64 batches) const {
    const i64 size = berth::detail::size_of(data.type);
    expect(leading >= (transposed ? columns : rows), "the leading dimension of ", name, " is ",
           leading, ", less than its ", transposed ? columns : rows, " stored rows");
    expect(reinterpret_cast<std::intptr_t>(data.data) % size == 0, name, " is not aligned");
    const i64 span = offset(batches - 1, rows - 1, columns - 1) + 1;
    return memory_on(current_card, data.data, static_cast<std::size_t>(span * size));
  }
};

view view_of(const void* data, cudaDataType type) {
  expect(type == CUDA_R_32F || type == CUDA_R_16BF || type == CUDA_R_16F,
         "that type is not simulated");
  return {const_cast<void*>(data),
          type == CUDA_R_32F ? dtype::f32 : (type == CUDA_R_16BF ? dtype::bf16 : dtype::f16)};
}

void multiply(const matrix& a, const matrix& b, const matrix& c, i64 batch, float alpha,
              float beta) {
  std::vector<float> left;
  for (i64 k = 0; k < a.columns; ++k) {
    for (i64 row = 0; row < a.rows; ++row) left.push_back(a.data.number(a.offset(batch, row, k)));
  }
  for (i64 column = 0; column < c.columns; ++column) {
    std::vector<double> sums(static_cast<std::size_t>(c.rows));
    const float* next = left.data();
    for (i64 k = 0; k < a.columns; ++k) {
      const double factor = b.data.number(b.offset(batch, k, column));
      for (double& sum : sums) sum += factor * *next++;
    }
    i64 at = c.offset(batch, 0, column);
    for (const double sum : sums) {
      const float kept = beta == 0 ? 0 : beta * c.data.number(at);
      c.data.set(at++, alpha * static_cast<float>(sum) + kept);
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
const char* cublasGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "CUBLAS_STATUS_INVALID_VALUE" : "another status";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return blas_call(__func__, [&] {
    count_allocation();
    *handle = add(sessions(), std::make_shared<session>(session{current_card}));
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
    expect(m > 0 && n > 0 && k > 0 && batches > 0, "an extent is not positive");
    expect(compute == CUBLAS_COMPUTE_32F && a_type == b_type &&
               (c_type == a_type || c_type == CUDA_R_32F),
           "cuBLAS does not take these types together");
    expect(batches == 1 || c_stride != 0, "the batch's results overlap");
    const matrix a{view_of(a_data, a_type), m, k, a_leading, a_stride, a_form != CUBLAS_OP_N};
    const matrix b{view_of(b_data, b_type), k, n, b_leading, b_stride, b_form != CUBLAS_OP_N};
    const matrix c{view_of(c_data, c_type), m, n, c_leading, c_stride, false};
    task product{.touched = {a.checked_memory("A", batches), b.checked_memory("B", batches),
                             c.checked_memory("C", batches)}};
    if (state().runs_kernels) {
      product.work = [=, scale = *static_cast<const float*>(alpha),
                      keep = *static_cast<const float*>(beta)] {
        for (i64 batch = 0; batch < batches; ++batch) multiply(a, b, c, batch, scale, keep);
      };
    }
    queue.push(std::move(product));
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
