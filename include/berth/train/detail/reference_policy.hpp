// The reference policy of DPO and GRPO: the model at the start of the run.
#pragma once

#include <berth/detail/backend/map.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/nn/detail/layer_data.hpp>
#include <berth/nn/parameter.hpp>
#include <berth/tensor/detail/graph.hpp>

namespace berth::detail {

class reference_policy {
 public:
  /// For a run that starts with new adapters, which add nothing yet. It takes no memory.
  reference_policy() = default;

  /// Copies the parameters as they are now, or as a file from `save` has them.
  explicit reference_policy(parameter_list parameters, const safetensors_file* saved = nullptr)
      : parameters_(std::move(parameters)) {
    for (const parameter& each : parameters_) {
      const array& now = access::of(each).value;
      start_.push_back(saved != nullptr ? load_erased(*saved, each.name(), now.place(), now.type,
                                                      shard_of(access::of(each)))
                                        : copied(now, now.type));
      require<file_error>(start_.back().extents == now.extents, "the reference policy's ",
                          each.name(), " has shape ", start_.back().extents, ", not ", now.extents);
    }
  }

  /// Calls `work` with the reference weights swapped in. There are no gradients at that time, so
  /// the copy of the trained weights needs no more than their memory.
  void during(const std::function<void()>& work) const {
    if (parameters_.empty()) {
      const scoped_value off(pass_context::current().adapters, false);
      return work();
    }
    std::vector<array> trained;
    trained.reserve(parameters_.size());
    for (const parameter& each : parameters_)
      trained.push_back(copied(access::of(each).value, access::of(each).value.type));
    try {
      set(start_);
      work();
    } catch (...) {
      set(trained);
      throw;
    }
    set(trained);
  }

  /// Writes nothing if there is no copy.
  void save(const std::filesystem::path& file) const {
    if (parameters_.empty()) return;
    safetensors_writer writer;
    for (std::size_t i = 0; i < start_.size(); ++i)
      add_erased(writer, parameters_[i].name(), start_[i], shard_of(access::of(parameters_[i])));
    writer.save(file);
  }

 private:
  void set(const std::vector<array>& values) const {
    for (std::size_t i = 0; i < values.size(); ++i)
      assign(access::of(parameters_[i]).value, values[i]);
  }

  parameter_list parameters_;
  std::vector<array> start_;
};

}  // namespace berth::detail
