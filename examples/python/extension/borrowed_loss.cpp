#include "borrowed_loss.hpp"

#include <berth/detail/backend/cpu/device.hpp>
#include <berth/detail/backend/map.hpp>
#include <berth/loss/detail/tokens.hpp>

#include <dlfcn.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace berth::borrowed {
namespace {

using namespace detail;

/// PyTorch maps each large block anew, and faulting that in by 4 KiB pages takes longer than a
/// small batch's GEMMs. NumPy gives its own arrays the same advice.
void advise_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (std::align(huge_page, huge_page, data, bytes) != nullptr)
    madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);
}

class caller_memory final : public memory_source {
 public:
  caller_memory(const context& caller, bool on_host) : caller_(&caller), on_host_(on_host) {}

  void* take(std::size_t bytes, std::string& /*why*/) override {
    void* data = caller_->allocate(std::max<std::size_t>(bytes, 1));
    if (on_host_) advise_huge_pages(data, bytes);
    return data;
  }
  void give(void* /*data*/, std::size_t /*bytes*/) override {}

 private:
  const context* caller_;
  bool on_host_;
};

/// A library's thread count, by the functions that this module's libraries would call.
struct thread_setting {
  thread_setting(const char* getter, const char* setter)
      : get(reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, getter))),
        set(reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, setter))) {}

  int (*get)();
  void (*set)(int);
};

/// A CPU device spreads single-threaded GEMMs over its own threads. PyTorch and NumPy may share
/// OpenMP and OpenBLAS with it, so they get their counts back.
class single_threaded {
 public:
  explicit single_threaded(const thread_setting& setting)
      : setting_(&setting), before_(setting.get != nullptr ? setting.get() : 1) {
    if (before_ != 1) setting_->set(1);
  }
  single_threaded(const single_threaded&) = delete;
  single_threaded& operator=(const single_threaded&) = delete;
  ~single_threaded() {
    if (before_ != 1) setting_->set(before_);
  }

 private:
  const thread_setting* setting_;
  int before_;
};

struct device_slot {
  std::mutex in_use;
  std::shared_ptr<device> opened;
};

device_slot& slot_of(device_id id) {
  static std::mutex mutex;
  static immortal<std::map<std::pair<device_kind, int>, device_slot>> slots;
  const std::scoped_lock lock(mutex);
  return slots.value[{id.kind, id.index}];
}

device_id id_of(const char* operation, DLDevice where) {
  if (where.device_type == kDLCUDA) return {device_kind::gpu, where.device_id};
  require(where.device_type == kDLCPU || where.device_type == kDLCUDAHost, operation,
          ": DLPack's device type ", static_cast<int>(where.device_type),
          " is neither a CPU nor CUDA");
  return {device_kind::cpu, 0};
}

std::shared_ptr<device> open_device(const char* operation, device_id id) {
  static const std::atomic<int> siblings = 1;
  const device_request request{.id = id, .ordinal = id.index, .siblings = &siblings};
  if (id.kind == device_kind::cpu) {
    auto host = std::make_shared<cpu_device>(request);
    host->compute_on_calling_thread();
    return host;
  }
  const backend& cuda = backend_of(device_kind::gpu);
  std::string why = "this process does not see it";
  const bool present = id.index >= 0 && id.index < cuda.count(why);
  require<device_error>(present, operation, ": berth cannot use ", id, ": ", why);
  return cuda.open(request);
}

/// Exclusive use of a device, with the caller's stream, threads and allocator.
class session {
 public:
  session(const char* operation, DLDevice where, const context& caller)
      : operation_(operation), stream_(caller.stream) {
    const device_id id = id_of(operation, where);
    device_slot& slot = slot_of(id);
    lock_ = std::unique_lock(slot.in_use);
    if (id.kind == device_kind::cpu) {
      static const thread_setting openmp("omp_get_max_threads", "omp_set_num_threads");
      static const thread_setting blas("openblas_get_num_threads", "openblas_set_num_threads");
      // In this order, since an OpenBLAS that is built on OpenMP sets both.
      openmp_.emplace(openmp);
      blas_.emplace(blas);
    }
    if (!slot.opened) slot.opened = open_device(operation, id);
    place_ = slot.opened.get();
    place_->require_own_process();
    if (gpu_device* gpu = place_->as_gpu()) {
      if (gpu->stream(stream_kind::compute) != stream_) gpu->use_stream(stream_);
      throw_earlier_fault();
    } else {
      static_cast<cpu_device*>(place_)->set_threads(caller.threads);
    }
    place_->use_source(std::make_shared<caller_memory>(caller, on_host()));
  }
  session(const session&) = delete;
  session& operator=(const session&) = delete;

  ~session() {
    try {
      place_->use_source(nullptr);
      // After an exception, a fault of this call must not be left for the next.
      if (!finished_) finish();
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first exception says more
    }
  }

  device& place() const { return *place_; }

  void finish() {
    finished_ = true;
    if (on_host()) place_->synchronize();
  }

  array read(const char* name, const DLTensor* tensor, std::initializer_list<dtype> types) const {
    if (tensor == nullptr) return {};
    const DLDataType given = tensor->dtype;
    std::string names;
    for (const dtype type : types) {
      const DLDataType taken = dlpack_type(type);
      if (given.code == taken.code && given.bits == taken.bits)
        return import_dlpack(*place_, type, *tensor, stream_, /*read_only=*/false, [] {});
    }
    for (const dtype type : types)
      names += text(names.empty() ? "" : " or ", dlpack_type_name(dlpack_type(type)));
    fail(operation_, ": ", name, " has elements of ", dlpack_type_name(given), ", not ", names);
  }

  array written(const char* name, const DLTensor* tensor,
                std::initializer_list<dtype> types) const {
    array out = read(name, tensor, types);
    if (out && on_host() && out.dense())
      advise_huge_pages(static_cast<char*>(tensor->data) + tensor->byte_offset, out.bytes());
    return out;
  }

 private:
  bool on_host() const { return place_->backend().host_memory; }

  void throw_earlier_fault() try { place_->throw_faults(); } catch (const usage_error& error) {
    fail(error.what(), ", in an earlier call");
  }

  const char* operation_;
  CUstream_st* stream_;
  std::unique_lock<std::mutex> lock_;
  std::optional<single_threaded> openmp_, blas_;
  device* place_ = nullptr;
  bool finished_ = false;
};

constexpr std::initializer_list<dtype> floating{dtype::f32, dtype::bf16, dtype::f16};
constexpr std::initializer_list<dtype> numbers{dtype::f32, dtype::bf16, dtype::f16, dtype::i32,
                                               dtype::i64};

}  // namespace

void run_loss(const char* operation, const loss_inputs& in, const loss_outputs& out,
              const scalar_options& options, const context& caller) {
  require(in.input != nullptr && in.labels != nullptr, operation, ": it needs an input and labels");
  session call(operation, (in.weight != nullptr ? in.weight : in.input)->device, caller);
  const array input = call.read(in.weight != nullptr ? "hidden" : "logits", in.input, floating);
  const array weight = call.read("weight", in.weight, floating);
  require(!weight || weight.type == input.type, operation, ": hidden is ", input.type,
          " and weight is ", weight.type, "; cast one of them, or use autocast");
  const array labels = call.read("labels", in.labels, {dtype::i64, dtype::i32});

  loss_settings settings(operation, options);
  settings.least_memory = true;
  settings.bias = call.read("bias", in.bias, floating);
  settings.class_weight = call.read("class_weight", in.class_weight, floating);
  settings.token_weight = call.read("token_weight", in.token_weight, floating);
  settings.n_items.stored = call.read("n_items", in.n_items, numbers);
  settings.loss_scale.stored = call.read("loss_scale", in.loss_scale, numbers);
  variable lse, argmax, accuracy, entropy;
  if (out.lse != nullptr) settings.lse = &lse;
  if (out.argmax != nullptr) settings.argmax = &argmax;
  if (out.accuracy != nullptr) settings.accuracy = &accuracy;
  if (out.entropy != nullptr) settings.entropy = &entropy;

  const array loss = call.written("loss", out.loss, {dtype::f32});
  const loss_gradients gradients{
      .input = {call.written("d_input", out.d_input, {input.type})},
      .weight = {call.written("d_weight", out.d_weight, {dtype::f32, input.type}),
                 out.accumulate_d_weight},
      .bias = {call.written("d_bias", out.d_bias, {dtype::f32})},
      .upstream = call.read("upstream", in.upstream, floating)};
  if (weight)
    fused_loss_buffers(input, variable(weight), labels, loss, gradients, settings);
  else
    cross_entropy_buffers(input, labels, loss, gradients, settings);

  const auto hand_over = [&](const char* name, const DLTensor* tensor, const array& value) {
    if (tensor == nullptr) return;
    const array to = call.written(name, tensor, {value.type});
    require(to.extents == value.extents, operation, ": ", name, " has shape ", to.extents, ", not ",
            value.extents);
    assign(to, value);
  };
  hand_over("lse", out.lse, lse.value);
  hand_over("argmax", out.argmax, argmax.value);
  hand_over("accuracy", out.accuracy, accuracy.value);
  hand_over("entropy", out.entropy, entropy.value);
  call.finish();
}

void scale(const DLTensor& gradient, const DLTensor& factors, const context& caller) {
  session call("backward", gradient.device, caller);
  const array rows = call.read("the gradient", &gradient, floating);
  const array by = call.read("upstream", &factors, {dtype::f32});
  require(rows.dense() && rows.rank() > 0 &&
              (by.elements() == 1 || by.extents == leading(rows.extents)),
          "backward: upstream of shape ", by.extents, " does not fit a dense gradient of shape ",
          rows.extents);
  scale_gradient(rows, by);
  call.finish();
}

std::int64_t single_chunk_tokens(bool gpu) {
  return (gpu ? gpu_tuning : cpu_tuning).loss.trained_rows;
}

}  // namespace berth::borrowed
