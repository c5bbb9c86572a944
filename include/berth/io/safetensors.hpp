// Reads and writes single safetensors files.
#pragma once

#include <berth/backend/copy.hpp>
#include <berth/io/reader.hpp>
#include <berth/tensor/tensor.hpp>

namespace berth {

/// An open safetensors file. Several threads may load from it at once.
class safetensors_file {
 public:
  /// Reads and checks the header. Throws `file_error`.
  explicit safetensors_file(const std::filesystem::path& path) : source_(path) {}

  const std::filesystem::path& path() const { return source_.file.path(); }
  const std::map<std::string, std::string>& metadata() const { return source_.header.metadata; }

  /// In alphabetical order.
  std::vector<std::string> names() const {
    std::vector<std::string> out;
    out.reserve(source_.header.entries.size());
    for (const auto& [name, entry] : source_.header.entries) out.push_back(name);
    return out;
  }

  bool contains(std::string_view name) const { return source_.header.entries.contains(name); }
  shape shape_of(std::string_view name) const { return find(name).shape; }

  /// As the file spells it: "BF16", "F64", "F8_E4M3".
  std::string_view dtype_of(std::string_view name) const { return find(name).dtype; }

  /// The values as `T`. Throws if `T` is an integer and they are not, or if one is out of its
  /// range.
  template <Element T, Device D>
  tensor<T, D> load(std::string_view name) const {
    return detail::access::make<T, D>(
        detail::read_array(detail::device_for<D>(), berth::dtype_of<T>, find(name)));
  }

  /// The bytes as they are stored, on the host, in pieces of `T`: `raw<double>` for F64.
  template <class T = std::uint8_t>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> raw(std::string_view name) const {
    const detail::stored_tensor stored = find(name);
    detail::require(sizeof(T) == 1 || stored.bytes == sizeof(T) * static_cast<std::size_t>(
                                                                      stored.shape.elements()),
                    "raw: ", name, " is ", stored.dtype, ", not a type of ", sizeof(T), " bytes");
    std::vector<T> out(stored.bytes / sizeof(T));
    stored.read(out.data(), 0, stored.bytes);
    return out;
  }

 private:
  friend detail::array load_erased(const safetensors_file& file, std::string_view name,
                                   detail::device& place, dtype type) {
    return detail::read_array(place, type, file.find(name));
  }

  detail::stored_tensor find(std::string_view name) const {
    const auto found = source_.header.entries.find(name);
    detail::require_of(path(), found != source_.header.entries.end(), "there is no tensor ", name);
    return {found->second, &source_, found->first};
  }

  detail::tensor_file source_;
};

/// Collects tensors from any devices, and streams them into a file.
class safetensors_writer {
 public:
  void set_metadata(const std::string& key, std::string value) {
    metadata_[key] = std::move(value);
  }

  /// Keeps a reference: `save` writes the values that the tensor has by then.
  template <Element T, Device D>
  void add(const std::string& name, const tensor<T, D>& values) {
    add_array(name, detail::access::of(values).value);
  }

  /// A tensor that `save` gets from `make()` when its turn comes, and then drops.
  template <std::invocable Make>
  void add(const std::string& name, const shape& extents, Make make) {
    add_item(name, {dtype_of<typename std::invoke_result_t<Make>::value_type>, extents,
                    [make = std::move(make)] { return detail::access::of(make()).value; }});
  }

  /// Waits for the tensors. If it throws, a file that was at `path` is still whole.
  [[gnu::noinline]] void save(const std::filesystem::path& path) const {
    std::string header = "{";
    for (const auto& [key, value] : metadata_)
      header +=
          detail::text(header == "{" ? "\"__metadata__\":{" : ",", quoted(key), ":", quoted(value));
    if (!metadata_.empty()) header += "}";
    detail::i64 end = 0;
    in_file_order([&](const std::string& name, const item& next) {
      const detail::i64 begin =
          std::exchange(end, end + next.extents.elements() * detail::size_of(next.type));
      header += detail::text(header == "{" ? "" : ",", quoted(name), R"(:{"dtype":")",
                             detail::stored_name(next.type), R"(","shape":)", next.extents,
                             R"(,"data_offsets":[)", begin, ",", end, "]}");
    });
    header += "}";
    header.append(-header.size() % 8, ' ');
    const detail::u64 length = header.size();
    detail::require(length <= detail::max_header_bytes, "save: the header would take ", length,
                    " bytes; the limit is ", detail::max_header_bytes);
    detail::parse_header(header, static_cast<std::size_t>(end), path);  // writes nothing unreadable

    detail::output_file file(path);
    file.write({reinterpret_cast<const char*>(&length), sizeof length});
    file.write(header);
    std::string buffer;
    in_file_order([&](const std::string& name, const item& next) {
      const detail::array values = next.make();
      detail::require(values && values.extents == next.extents, "save: ", name,
                      " was announced as ", next.extents, ", but is ", values.extents);
      const detail::array flat = detail::reshaped(values, {values.elements()});
      constexpr detail::i64 piece = 1 << 22;
      for (detail::i64 at = 0; at < flat.elements(); at += piece) {
        const auto part = detail::sliced(flat, 0, at, std::min(piece, flat.elements() - at));
        buffer.resize(part.bytes());
        detail::download(buffer.data(), part);
        file.write(buffer);
      }
    });
    file.commit();
  }

 private:
  friend void add_erased(safetensors_writer& writer, const std::string& name,
                         const detail::array& values) {
    writer.add_array(name, values);
  }

  struct item {
    dtype type;
    shape extents;
    std::function<detail::array()> make;
  };

  static std::string quoted(std::string_view raw) {
    std::string out = "\"";
    for (const char letter : raw) {
      if (letter == '"' || letter == '\\') out += '\\';
      if (static_cast<unsigned char>(letter) >= ' ')
        out += letter;
      else
        out += {'\\', 'u', '0', '0', "01"[letter / 16], "0123456789abcdef"[letter % 16]};
    }
    return out + '"';
  }

  [[gnu::noinline]] void add_array(const std::string& name, const detail::array& values) {
    detail::require(static_cast<bool>(values), "save: ", name, " is an empty handle, not a tensor");
    add_item(name, {values.type, values.extents, [values] { return values; }});
  }

  void add_item(const std::string& name, item next) {
    detail::require(name != "__metadata__" && items_.emplace(name, std::move(next)).second,
                    "save: the name ", name, " is taken");
  }

  /// Wide types first, so that every tensor is aligned for readers that map the file.
  void in_file_order(const std::function<void(const std::string&, const item&)>& visit) const {
    for (const int size : {8, 4, 2, 1}) {
      for (const auto& [name, next] : items_) {
        if (detail::size_of(next.type) == size) visit(name, next);
      }
    }
  }

  std::map<std::string, item> items_;
  std::map<std::string, std::string> metadata_;
};

}  // namespace berth
