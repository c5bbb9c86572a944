// Finding a sequence's images, and checking them against its placeholder tokens.
#pragma once

#include <berth/io/detail/json.hpp>
#include <berth/io/image.hpp>

#include <algorithm>
#include <span>

namespace berth::detail {

/// The first position from `from` on that has the image token, or the number of ids.
BERTH_LAZY inline i64 next_image_token(std::span<const std::int32_t> ids, i64 from, i64 token) {
  return std::find(ids.begin() + smaller(from, std::ssize(ids)), ids.end(), token) - ids.begin();
}

/// An error message, or nothing if each run of image tokens matches one image, in order.
BERTH_LAZY inline std::string problem_with_images(std::span<const std::int32_t> ids,
                                                  std::span<const row_image> images,
                                                  const std::optional<image_settings>& model) {
  if (!model) return images.empty() ? "" : "the sequence has images, but the model takes none";
  if (model->video_token && std::ranges::count(ids, *model->video_token) > 0)
    return text("the sequence has the video token ", *model->video_token,
                ", but berth takes no video");
  i64 at = next_image_token(ids, 0, model->token);
  for (std::size_t i = 0; i < images.size(); ++i) {
    const image_place& place = images[i].place;
    i64 end = at;
    while (end < std::ssize(ids) && ids[static_cast<std::size_t>(end)] == model->token) ++end;
    const std::string which = images[i].name.empty() ? text(i + 1) : printable(images[i].name);
    if (place.rows < 1 || place.columns < 1 || larger(place.rows, place.columns) > max_image_pixels)
      return text("image ", which, " has ", place.rows, " rows of ", place.columns, " tokens");
    if (end - at != place.tokens()) {
      return text("image ", which, " has ", place.columns * model->side, " x ",
                  place.rows * model->side, " pixels, so it needs ", place.tokens(),
                  " image tokens, but the sequence has ", end - at, " for it");
    }
    if (place.first_token != at)
      return text("the tokens of image ", which, " start at ", at, ", not at ", place.first_token);
    if (!images[i].load) return text("image ", which, " has no function to load it");
    at = next_image_token(ids, end, model->token);
  }
  if (at == std::ssize(ids)) return {};
  return text("the image token ", model->token, " at position ", at,
              " belongs to no image; the sequence has ", images.size(),
              images.size() == 1 ? " image" : " images");
}

/// Reads the headers of one data file's images.
class image_finder {
 public:
  BERTH_LAZY image_finder(const std::filesystem::path& data_file, const image_settings& model,
                          const image_reader* files)
      : folder_(absolute(data_file).parent_path()), model_(model), files_(files) {}

  /// Each image gets the next run of image tokens. `where` starts an error's message.
  BERTH_LAZY std::vector<row_image> find(const nlohmann::json& paths,
                                         std::span<const std::int32_t> ids,
                                         const std::string& where) const {
    require<file_error>(paths.is_null() || paths.is_array(), where, ": images is ",
                        printable(paths.dump()), ", not a list of paths");
    std::vector<row_image> images;
    for (const nlohmann::json& entry : paths) {
      const std::string name(string_in(entry));
      require<file_error>(!name.empty() && name.find('\0') == std::string::npos, where,
                          ": images has ", printable(entry.dump()), ", not a path");
      require<file_error>(
          files_ != nullptr, where,
          ": the sequence has images, but this program has no reader for them; build it "
          "with libpng (libpng-dev)");
      const i64 from = images.empty() ? 0 : images.back().place.end();
      images.push_back(open(folder_ / name, next_image_token(ids, from, model_.token), where));
    }
    return images;
  }

 private:
  template <class Read>
  static auto with_location(const std::string& where, const Read& read) try {
    return read();
  } catch (const file_error& error) {
    throw file_error(where + ": " + error.what());
  }

  BERTH_LAZY row_image open(const std::filesystem::path& path, i64 first,
                            const std::string& where) const {
    const image_size size = with_location(where, [&] { return files_->size(path); });
    require<file_error>(size.height % model_.side == 0 && size.width % model_.side == 0, where,
                        ": ", path, " has ", size.width, " x ", size.height,
                        " pixels, but the model needs multiples of ", model_.side,
                        "; examples/prepare.py resizes images");
    // A string takes less memory than a path, which also keeps each of its parts.
    const auto load = [read = files_->read, file = path.native(), size, where] {
      auto pixels = std::make_shared<const image>(with_location(where, [&] { return read(file); }));
      require<file_error>(pixels->size == size, where, ": ", file,
                          " has changed its size since the data was opened");
      return pixels;
    };
    return {
        {first, size.height / model_.side, size.width / model_.side}, load, path.filename(), path};
  }

  std::filesystem::path folder_;
  image_settings model_;
  const image_reader* files_;
};

}  // namespace berth::detail
