// Reads and writes single safetensors files.
#pragma once

#include <berth/tensor/detail/region.hpp>
#include <berth/tensor/tensor.hpp>

#include <filesystem>
#include <map>

namespace berth {

/// Collects tensors from any devices, and streams them into a file.
class safetensors_writer {
 public:
  BERTH_LAZY void set_metadata(const std::string& key, std::string value);

  /// Keeps a reference: `save` writes the values that the tensor has by then.
  template <Element T, Device D>
  void add(const std::string& name, const tensor<T, D>& values) {
    add_array(name, detail::access::of(values).value);
  }

  /// A lazy tensor: `save` calls `make()`, writes the result and frees it.
  template <std::invocable Make>
  void add(const std::string& name, const shape& extents, Make make) {
    add_item(name, {dtype_of<typename std::invoke_result_t<Make>::value_type>, extents,
                    [make = std::move(make)] { return detail::access::of(make()).value; }});
  }

  /// Waits for the tensors. If it throws, a file that was at `path` is still whole.
  BERTH_LAZY void save(const std::filesystem::path& path) const;

 private:
  /// With a `part`, the values are a shard along axis 0. A tensor's shards are added in order.
  friend void add_erased(safetensors_writer& writer, const std::string& name,
                         const detail::array& values, const detail::region* part = nullptr) {
    part != nullptr ? writer.add_shard(name, values, *part) : writer.add_array(name, values);
  }

  friend void add_erased(safetensors_writer& writer, const std::string& name, dtype type,
                         const shape& extents, std::function<detail::array()> make) {
    writer.add_item(name, {type, extents, std::move(make)});
  }

  struct item {
    dtype type;
    shape extents;
    std::function<detail::array()> make;
    std::vector<detail::array> shards{};  ///< instead of `make`; written one after the other
  };

  BERTH_LAZY static std::string quoted(std::string_view raw);

  BERTH_LAZY void add_array(const std::string& name, const detail::array& values);

  BERTH_LAZY void add_shard(const std::string& name, const detail::array& values,
                            const detail::region& part);

  BERTH_LAZY void add_item(const std::string& name, item next);

  /// Wide types first, so that every tensor is aligned for readers that map the file.
  BERTH_LAZY void in_file_order(
      const std::function<void(const std::string&, const item&)>& visit) const;

  std::map<std::string, item> items_;
  std::map<std::string, std::string> metadata_;
};

namespace detail {
struct stored_tensor;
struct tensor_file;
}  // namespace detail

/// An open safetensors file. Several threads may load from it at once. Copies share it.
class safetensors_file {
 public:
  /// Reads and checks the header. Throws `file_error`.
  BERTH_LAZY explicit safetensors_file(const std::filesystem::path& path);

  BERTH_LAZY const std::filesystem::path& path() const;
  BERTH_LAZY const std::map<std::string, std::string>& metadata() const;

  /// In alphabetical order.
  BERTH_LAZY std::vector<std::string> names() const;

  BERTH_LAZY bool contains(std::string_view name) const;
  BERTH_LAZY shape shape_of(std::string_view name) const;

  /// As the file spells it: "BF16", "F64", "F8_E4M3".
  BERTH_LAZY std::string_view dtype_of(std::string_view name) const;

  /// The values as `T`. Throws if `T` is an integer and they are not, or if one is out of its
  /// range.
  template <Element T, Device D>
  tensor<T, D> load(std::string_view name) const {
    return detail::access::make<T, D>(
        read_values(name, detail::device_for<D>(), berth::dtype_of<T>));
  }

  /// The bytes as they are stored, on the host, in pieces of `T`: `raw<double>` for F64.
  template <class T = std::uint8_t>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> raw(std::string_view name) const {
    std::vector<T> out(count_pieces(name, sizeof(T)));
    read_bytes(name, out.data());
    return out;
  }

 private:
  friend detail::array load_erased(const safetensors_file& file, std::string_view name,
                                   detail::device& place, dtype type,
                                   const detail::region* part = nullptr) {
    return file.read_values(name, place, type, part);
  }

  BERTH_LAZY detail::array read_values(std::string_view name, detail::device& place, dtype type,
                                       const detail::region* part = nullptr) const;

  BERTH_LAZY std::size_t count_pieces(std::string_view name, std::size_t size) const;

  BERTH_LAZY void read_bytes(std::string_view name, void* to) const;

  BERTH_LAZY detail::stored_tensor find(std::string_view name) const;

  std::shared_ptr<const detail::tensor_file> source_;
};

namespace detail {

/// Adds a sharded tensor. `save` joins its parts on the host, so no GPU needs room for all of it.
BERTH_LAZY void add_joined(safetensors_writer& writer, const std::string& name,
                           const std::vector<array>& parts, const shape& whole, int axis);

}  // namespace detail
}  // namespace berth

#ifndef BERTH_PREBUILT
#include <berth/io/detail/safetensors.inl>
#endif
