// The Python module berth._loss. Tensors are DLPack capsules, which it borrows for a call, so it is
// linked to no tensor library. berth/_loss.pyi has the signatures.
#include <berth/interop/dlpack_loss.hpp>

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <vector>

namespace {

namespace nb = nanobind;
using namespace berth;
using namespace nb::literals;

const DLTensor* tensor_in(nb::handle capsule) {
  if (capsule.is_none()) return nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") == 0)
    throw nb::type_error("berth: a tensor must be an unconsumed capsule named 'dltensor'");
  return &static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor;
}

template <std::size_t Count>
std::size_t index_of(std::string_view name, const std::array<const char*, Count>& names,
                     const char* complaint) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw usage_error(std::string("berth: ") + complaint + ", not '" + std::string(name) + "'");
  return static_cast<std::size_t>(found - names.begin());
}

/// Calls `work(context)` without the GIL. The blocks from `allocate` are dropped afterwards.
template <class Work>
void with_context(std::uintptr_t stream, int threads, const nb::callable& allocate, Work work) {
  if (threads < 1) throw usage_error("berth: threads must be at least 1");
  std::vector<nb::object> blocks;
  const borrowed::context caller{
      .stream = reinterpret_cast<CUstream_st*>(stream),  // NOLINT(performance-no-int-to-ptr)
      .threads = threads,
      .allocate = [&](std::size_t bytes) -> void* {
        const nb::gil_scoped_acquire gil;
        const DLTensor* block = tensor_in(blocks.emplace_back(allocate(bytes)));
        if (block == nullptr) throw std::bad_alloc();
        return static_cast<char*>(block->data) + block->byte_offset;
      }};
  const nb::gil_scoped_release released;
  work(caller);
}

using teacher_arguments = std::pair<std::array<nb::object, 3>, std::array<float, 4>>;

void run(std::string_view operation, const std::array<nb::object, 9>& inputs,
         const std::array<nb::object, 8>& outputs, std::uintptr_t stream, int threads,
         const nb::callable& allocate, bool accumulate_d_weight, std::string_view reduction_name,
         std::int64_t ignore_index, bool shift, float label_smoothing, float z_loss,
         float logit_scale, float softcap, std::optional<std::int64_t> counted_rows,
         std::int64_t workspace_bytes, std::string_view path,
         const std::optional<teacher_arguments>& teacher) {
  static constexpr std::array operations{"cross_entropy", "linear_cross_entropy", "token_log_probs",
                                         "linear_divergence"};
  const char* name = operations[index_of(operation, operations, "the operation is a loss's name")];
  if (workspace_bytes < 0) throw usage_error(std::string(name) + ": workspace_bytes is negative");
  const borrowed::scalar_options options{
      .reduction = static_cast<reduction>(index_of(
          reduction_name, std::array{"mean", "sum", "none"}, "reduction is mean, sum or none")),
      .ignore_index = ignore_index,
      .shift = shift,
      .label_smoothing = label_smoothing,
      .z_loss = z_loss,
      .logit_scale = logit_scale,
      .softcap = softcap,
      .counted_rows = counted_rows,
      .workspace_bytes = static_cast<std::size_t>(workspace_bytes),
      .path = static_cast<loss_path>(index_of(path, std::array{"automatic", "row_pass", "epilogue"},
                                              "path is automatic, row_pass or epilogue"))};
  const auto in = [&](std::size_t index) { return tensor_in(inputs[index]); };
  const auto out = [&](std::size_t index) { return tensor_in(outputs[index]); };
  borrowed::loss_inputs read{in(0), in(1), in(2), in(3), in(4), in(5), in(6), in(7), in(8)};
  if (teacher) {
    const auto& [tensors, numbers] = *teacher;
    read.teacher = {tensor_in(tensors[0]),
                    tensor_in(tensors[1]),
                    tensor_in(tensors[2]),
                    numbers[0],
                    numbers[1],
                    numbers[2],
                    numbers[3]};
  }
  const borrowed::loss_outputs written{
      out(0), out(1), out(2), out(3), out(4), out(5), out(6), out(7), accumulate_d_weight};
  with_context(stream, threads, allocate, [&](const borrowed::context& caller) {
    borrowed::run_loss(name, read, written, options, caller);
  });
}

void scale(const nb::capsule& gradient, const nb::capsule& factors, std::uintptr_t stream,
           int threads, const nb::callable& allocate) {
  const DLTensor &rows = *tensor_in(gradient), &by = *tensor_in(factors);
  with_context(stream, threads, allocate,
               [&](const borrowed::context& caller) { borrowed::scale(rows, by, caller); });
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): the macro's own parameter
NB_MODULE(_loss, exported) {
  exported.def("run", run, "operation"_a, "inputs"_a, "outputs"_a, "stream"_a, "threads"_a,
               "allocate"_a, "accumulate_d_weight"_a = false, "reduction"_a = "mean",
               "ignore_index"_a = -100, "shift"_a = false, "label_smoothing"_a = 0.0F,
               "z_loss"_a = 0.0F, "logit_scale"_a = 1.0F, "softcap"_a = 0.0F,
               "counted_rows"_a = nb::none(), "workspace_bytes"_a = 0, "path"_a = "automatic",
               "teacher"_a = nb::none());
  exported.def("scale", scale);
  exported.def("single_chunk_tokens", borrowed::single_chunk_tokens);
}
