// cuDNN's fused attention. It has no kernels, so the host compiler takes it. Include it in one file
// of a program that has the CUDA back end, and link cuDNN; the target berth::cudnn does both.
#pragma once

#include <berth/base/launcher.hpp>
#include <berth/detail/backend/cuda/cudnn_support.hpp>
#include <berth/detail/backend/cuda/guard.cuh>
#include <berth/detail/backend/gpu_device.hpp>
#include <berth/detail/backend/records.hpp>

// The front end's own copy of nlohmann/json would clash with the program's.
#ifndef CUDNN_FRONTEND_SKIP_JSON_LIB
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#endif
#include <cudnn_frontend.h>

namespace berth::detail {

/// One device's handle, made at its first use.
class cudnn_handle {
 public:
  explicit cudnn_handle(gpu_device& target) : target_(&target) {}

  /// Calls `work(handle)` with the GPU current and the handle on the compute stream. `work`
  /// returns the front end's status.
  template <class Work>
  void call(const char* what, Work work) {
    const std::scoped_lock lock(mutex_);
    cudaStream_t stream = target_->stream(stream_kind::compute);
    std::string failure;
    target_->with_gpu([&] {
      try {
        cudnnHandle_t fresh = nullptr;
        if (!handle_) check(cudnnCreate(&fresh));
        if (!handle_) handle_ = {fresh, {target_->id().index}};
        check(cudnnSetStream(handle_.get(), stream));
        auto status = work(handle_.get());
        if (status.is_bad()) failure = ": " + status.get_message();
      } catch (const std::runtime_error& error) {
        failure = text(": ", error.what());
      }
      if (!failure.empty()) cudaGetLastError();
    });
    std::replace(failure.begin(), failure.end(), '\n', ' ');
    require<device_error>(failure.empty(), what, " failed on ", target_->name(), failure);
  }

 private:
  static void check(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(cudnnGetErrorString(status));
  }

  gpu_device* target_;
  std::mutex mutex_;
  owned<cudnnHandle_t, cudnnDestroy> handle_;
};

/// The cuDNN graph of one plan's forward or backward pass, and the arrays that its tensors bind to.
class cudnn_pass {
 public:
  cudnn_pass(cudnn_handle& handle, const attention_plan& plan, bool backward)
      : handle_(&handle), plan_(plan) {
    handle.call("building cuDNN's attention", [&](cudnnHandle_t cudnn) {
      describe(backward);
      auto status = graph_.build(cudnn, {cudnn_frontend::HeurMode_t::A});
      return status.is_bad() ? status : graph_.get_workspace_size(workspace_bytes_);
    });
  }

  void operator()(const attention_arrays& data) const {
    std::unordered_map<tensor_pointer, void*> addresses;
    for (const port& each : ports_)
      addresses[each.tensor] =
          (each.written ? (data.*each.source).write() : (data.*each.source).read()).data;
    const array workspace = allocate(data.q.place(), dtype::u8, {workspace_bytes_});
    void* scratch = workspace.write().data;
    data.q.place().check_operands("attention");
    handle_->call("cuDNN's attention",
                  [&](cudnnHandle_t cudnn) { return graph_.execute(cudnn, addresses, scratch); });
  }

 private:
  using element = cudnn_frontend::DataType_t;
  using attributes = cudnn_frontend::graph::Tensor_attributes;
  using tensor_pointer = std::shared_ptr<attributes>;
  using member = array attention_arrays::*;
  using arrays = attention_arrays;

  struct port {
    tensor_pointer tensor;
    member source;
    bool written;
  };

  tensor_pointer input(member source, const attributes& form) {
    ports_.push_back({graph_.tensor(form), source, false});
    return ports_.back().tensor;
  }

  void output(member source, const tensor_pointer& result, attributes form) {
    result->set_output(true)
        .set_data_type(form.get_data_type())
        .set_dim(form.get_dim())
        .set_stride(form.get_stride());
    if (plan_.kind.ragged) result->set_ragged_offset(form.get_ragged_offset());
    ports_.push_back({result, source, true});
  }

  tensor_pointer list(member source, i64 count, element type) {
    return input(
        source,
        attributes().set_dim({count, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(type));
  }

  /// cuDNN's axes are [batch, head, token, size], and memory has [batch, token, head, size].
  attributes per_token(element type, const shape& row, i64 stride, member starts) {
    const i64 length = row[0], heads = row[1], size = row[2];
    attributes form;
    form.set_data_type(type)
        .set_dim({plan_.sequences, heads, length, size})
        .set_stride({length * stride, size, stride, 1});
    if (plan_.kind.ragged)
      form.set_ragged_offset(list(starts, plan_.sequences + 1, element::INT64));
    return form;
  }

  template <class Options>
  Options with_rule(Options options) {
    const attention_kind& kind = plan_.kind;
    options.set_name("attention").set_attn_scale(kind.rule.scale);
    if (kind.crossed)
      options.set_causal_mask_bottom_right(kind.rule.causal);
    else
      options.set_causal_mask(kind.rule.causal);
    // Like berth's, cuDNN's window counts the query's own position.
    if (kind.rule.window > 0) options.set_sliding_window_length(static_cast<int>(kind.rule.window));
    if (kind.masked) {
      options.set_padding_mask(true)
          .set_seq_len_q(list(&arrays::query_lengths, plan_.sequences, element::INT32))
          .set_seq_len_kv(list(&arrays::key_lengths, plan_.sequences, element::INT32));
    }
    return options;
  }

  void describe(bool backward) {
    const attention_kind& kind = plan_.kind;
    const element type = kind.type == dtype::bf16 ? element::BFLOAT16 : element::HALF;
    graph_.set_io_data_type(type)
        .set_intermediate_data_type(element::FLOAT)
        .set_compute_data_type(element::FLOAT);
    const i64 length = plan_.length.queries;
    const shape by_query{length, kind.heads, kind.head_size};
    const shape by_key{plan_.length.keys, kind.key_heads, kind.head_size};
    const attributes queries = per_token(type, by_query, kind.strides.query, &arrays::query_starts);
    const attributes results =
        per_token(type, by_query, kind.strides.result, &arrays::result_starts);
    const attributes keys = per_token(type, by_key, kind.strides.key, &arrays::key_starts);
    const attributes values = per_token(type, by_key, kind.strides.key, &arrays::key_starts);
    // Ragged log-sum-exps are token-major, and padded ones head-major.
    attributes statistics =
        per_token(element::FLOAT, {length, kind.heads, 1}, kind.heads, &arrays::statistic_starts);
    if (!kind.ragged) statistics.set_stride({kind.heads * length, length, 1, 1});

    const auto q = input(&arrays::q, queries);
    const auto k = input(&arrays::k, keys);
    const auto v = input(&arrays::v, values);
    if (!backward) {
      auto options = with_rule(cudnn_frontend::graph::SDPA_attributes());
      const auto [out, sums] = graph_.sdpa(q, k, v, options.set_generate_stats(true));
      output(&arrays::out, out, results);
      output(&arrays::statistics, sums, statistics);
      return;
    }
    auto options = with_rule(cudnn_frontend::graph::SDPA_backward_attributes());
    // Without these, the workspace is that of all sequences at the longest length.
    if (kind.ragged)
      options.set_max_total_seq_len_q(plan_.all.queries).set_max_total_seq_len_kv(plan_.all.keys);
    const auto out = input(&arrays::out, results);
    const auto d_out = input(&arrays::d_out, results);
    const auto sums = input(&arrays::statistics, statistics);
    const auto [dq, dk, dv] = graph_.sdpa_backward(q, k, v, out, d_out, sums, options);
    output(&arrays::dq, dq, queries);
    output(&arrays::dk, dk, keys);
    output(&arrays::dv, dv, values);
  }

  cudnn_handle* handle_;
  attention_plan plan_;
  cudnn_frontend::graph::Graph graph_;
  std::vector<port> ports_;
  std::int64_t workspace_bytes_ = 0;
};

class cudnn_attention final : public attention_library {
 public:
  explicit cudnn_attention(gpu_device& target)
      : capability_(target.capability()), handle_(target) {}

  static std::unique_ptr<attention_library> open(device& place) {
    gpu_device& target = *place.as_gpu();
    if (environment_number("BERTH_CUDNN", 1) == 0 || target.capability() < 80) return nullptr;
    return std::make_unique<cudnn_attention>(target);
  }

  std::string name() const override { return "cuDNN"; }

  bool takes(const attention_kind& kind) const override {
    return cudnn_takes(cudnnGetVersion(), capability_, kind);
  }

  std::unique_ptr<attention_kernel> build(const attention_plan& plan) override {
    return std::make_unique<kernel>(handle_, plan);
  }

 private:
  class kernel final : public attention_kernel {
   public:
    kernel(cudnn_handle& handle, const attention_plan& plan)
        : handle_(&handle), plan_(plan), forward_(handle, plan, false) {}

    void forward(const attention_arrays& data) override { forward_(data); }
    void backward(const attention_arrays& data) override { backward_.value()(data); }
    void build_backward() override { backward_.emplace(*handle_, plan_, true); }

   private:
    cudnn_handle* handle_;
    attention_plan plan_;
    cudnn_pass forward_;
    std::optional<cudnn_pass> backward_;
  };

  int capability_;
  cudnn_handle handle_;
};

BERTH_REGISTRATION void register_cudnn() {
  backend_of(device_kind::gpu).open_attention = &cudnn_attention::open;
}

}  // namespace berth::detail
