// The fused loss behind a C interface that speaks DLPack. torch_loss.py calls it from PyTorch.
#include <berth/interop/dlpack.hpp>
#include <berth/loss/linear_cross_entropy.hpp>

using namespace berth;

namespace {

struct request {
  const DLTensor &hidden, &weight, &labels;
  bool wants_d_hidden, wants_d_weight;
  CUstream_st* stream;
};

template <Floating T, Device D>
void compute(const request& in, DLManagedTensor** results) {
  const auto hidden = from_dlpack<T, D>(in.hidden, in.stream);
  const auto weight = from_dlpack<T, D>(in.weight, in.stream);
  const auto labels = from_dlpack<std::int64_t, D>(in.labels, in.stream);
  const auto loss = empty<float, D>({});
  tensor<T, D> d_hidden;
  tensor<float, D> d_weight;
  loss_buffers<T, D> buffers{.loss = loss};
  if (in.wants_d_hidden) buffers.d_input = d_hidden = empty<T, D>(hidden.shape());
  if (in.wants_d_weight) buffers.d_weight = d_weight = empty<float, D>(weight.shape());
  linear_cross_entropy_into(hidden, weight, labels, buffers);
  results[0] = to_dlpack(loss, in.stream);
  if (in.wants_d_hidden) results[1] = to_dlpack(d_hidden, in.stream);
  if (in.wants_d_weight) results[2] = to_dlpack(d_weight, in.stream);
}

template <Device D>
void compute_on(const request& in, DLManagedTensor** results) {
  if (in.hidden.dtype.code == kDLBfloat) return compute<bf16, D>(in, results);
  compute<float, D>(in, results);
}

}  // namespace

// Borrows the inputs. `results` gets the mean loss and the wanted gradients, which the caller then
// owns. Returns null, or a message that lasts until this thread's next call.
extern "C" [[gnu::visibility("default")]] const char* fused_loss(
    const DLManagedTensor* hidden, const DLManagedTensor* weight, const DLManagedTensor* labels,
    bool wants_d_hidden, bool wants_d_weight, CUstream_st* stream, DLManagedTensor** results) try {
  const request in{hidden->dl_tensor, weight->dl_tensor, labels->dl_tensor,
                   wants_d_hidden,    wants_d_weight,    stream};
  if (in.hidden.device.device_type == kDLCUDA)
    compute_on<gpu<0>>(in, results);  // GPU 0, or under torchrun the rank's own
  else
    compute_on<cpu<0>>(in, results);
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  message = error.what();
  return message.c_str();
}
