// Looking tensors up in a safetensors file, and writing one.
#pragma once

#include <berth/detail/backend/copy.hpp>
#include <berth/io/detail/reader.hpp>
#include <berth/io/safetensors.hpp>

namespace berth {

BERTH_OUT_OF_LINE safetensors_file::safetensors_file(const std::filesystem::path& path)
    : source_(std::make_shared<detail::tensor_file>(path)) {}

BERTH_OUT_OF_LINE const std::filesystem::path& safetensors_file::path() const {
  return source_->file.path();
}

BERTH_OUT_OF_LINE const std::map<std::string, std::string>& safetensors_file::metadata() const {
  return source_->header.metadata;
}

BERTH_OUT_OF_LINE std::vector<std::string> safetensors_file::names() const {
  std::vector<std::string> out;
  out.reserve(source_->header.entries.size());
  for (const auto& [name, entry] : source_->header.entries) out.push_back(name);
  return out;
}

BERTH_OUT_OF_LINE bool safetensors_file::contains(std::string_view name) const {
  return source_->header.entries.contains(name);
}

BERTH_OUT_OF_LINE shape safetensors_file::shape_of(std::string_view name) const {
  return find(name).shape;
}

BERTH_OUT_OF_LINE std::string_view safetensors_file::dtype_of(std::string_view name) const {
  return find(name).dtype;
}

BERTH_OUT_OF_LINE detail::array safetensors_file::read_values(std::string_view name,
                                                              detail::device& place, dtype type,
                                                              const detail::region* part) const {
  return detail::read_array(place, type, part != nullptr ? find(name).cut(*part) : find(name));
}

BERTH_OUT_OF_LINE std::size_t safetensors_file::count_pieces(std::string_view name,
                                                             std::size_t size) const {
  const detail::stored_tensor stored = find(name);
  detail::require(
      size == 1 || stored.bytes == size * static_cast<std::size_t>(stored.shape.elements()),
      "raw: ", name, " is ", stored.dtype, ", not a type of ", size, " bytes");
  return stored.bytes / size;
}

BERTH_OUT_OF_LINE void safetensors_file::read_bytes(std::string_view name, void* to) const {
  const detail::stored_tensor stored = find(name);
  stored.read(to, 0, stored.bytes);
}

BERTH_OUT_OF_LINE detail::stored_tensor safetensors_file::find(std::string_view name) const {
  const auto found = source_->header.entries.find(name);
  detail::require_of(path(), found != source_->header.entries.end(), "there is no tensor ", name);
  return {found->second, source_.get(), found->first};
}

BERTH_OUT_OF_LINE void safetensors_writer::set_metadata(const std::string& key, std::string value) {
  metadata_[key] = std::move(value);
}

BERTH_OUT_OF_LINE void safetensors_writer::save(const std::filesystem::path& path) const {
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
  const auto write = [&](const detail::array& values) {
    const detail::array flat = detail::reshaped(values, {values.elements()});
    constexpr detail::i64 piece = 1 << 22;
    for (detail::i64 at = 0; at < flat.elements(); at += piece) {
      const auto part = detail::sliced(flat, 0, at, std::min(piece, flat.elements() - at));
      buffer.resize(part.bytes());
      detail::download(buffer.data(), part);
      file.write(buffer);
    }
  };
  in_file_order([&](const std::string& name, const item& next) {
    if (!next.make) {
      detail::i64 rows = 0;
      for (const detail::array& shard : next.shards) rows += shard.extents[0];
      detail::require(rows == next.extents[0], "save: only some parts of ", name, " are here");
      std::ranges::for_each(next.shards, write);
      return;
    }
    const detail::array values = next.make();
    detail::require(values && values.extents == next.extents, "save: ", name, " was announced as ",
                    next.extents, ", but is ", values.extents);
    write(values);
  });
  file.commit();
}

BERTH_OUT_OF_LINE std::string safetensors_writer::quoted(std::string_view raw) {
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

BERTH_OUT_OF_LINE void safetensors_writer::add_array(const std::string& name,
                                                     const detail::array& values) {
  detail::require(static_cast<bool>(values), "add: ", name, " is an empty handle, not a tensor");
  add_item(name, {values.type, values.extents, [values] { return values; }});
}

BERTH_OUT_OF_LINE void safetensors_writer::add_shard(const std::string& name,
                                                     const detail::array& values,
                                                     const detail::region& part) {
  detail::require(part.axis == 0, "add: ", name, " is not sharded along its first axis");
  if (!items_.contains(name) || items_.at(name).make) add_item(name, {values.type, part.whole, {}});
  items_.at(name).shards.push_back(values);
}

BERTH_OUT_OF_LINE void safetensors_writer::add_item(const std::string& name, item next) {
  detail::require(name != "__metadata__" && items_.emplace(name, std::move(next)).second,
                  "add: the name ", name, " is taken");
}

BERTH_OUT_OF_LINE void safetensors_writer::in_file_order(
    const std::function<void(const std::string&, const item&)>& visit) const {
  for (const int size : {8, 4, 2, 1}) {
    for (const auto& [name, next] : items_) {
      if (detail::size_of(next.type) == size) visit(name, next);
    }
  }
}

namespace detail {

BERTH_OUT_OF_LINE void add_joined(safetensors_writer& writer, const std::string& name,
                                  const std::vector<array>& parts, const shape& whole, int axis) {
  if (axis == 0) {
    const region rows{whole};
    for (const array& part : parts) add_erased(writer, name, part, &rows);
    return;
  }
  add_erased(writer, name, parts[0].type, whole, [=] {
    array joined = allocate(cpu_numbered(0), parts[0].type, whole);
    i64 first = 0;
    for (const array& part : parts) {
      copy_into(sliced(joined, axis, first, part.extents[axis]), part);
      part.place().record()->wait();
      part.place().throw_faults_of_thread();
      first += part.extents[axis];
    }
    require(first == whole[axis], "save: only some parts of ", name, " are here");
    return joined;
  });
}

}  // namespace detail
}  // namespace berth
