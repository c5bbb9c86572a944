// PNG files, and the sequences that name them.
#include <berth/io/dataset.hpp>
#include <berth/io/png.hpp>

#include <malloc.h>

#include "forge.hpp"
#include "support/pictures.hpp"

using namespace berth;
using namespace testing;

namespace {

/// The image token is 9, the video token is 8, and a token has 2 x 2 pixels.
struct pictured_rows : scratch_folder {
  pictured_rows() {
    write_png(path() / "wide.png", 6, 2);
    write_png(path() / "square.png", 4, 4);
  }

  /// `row` is on the file's third line.
  token_dataset open(const std::string& row, std::int64_t max_length = 0) const {
    write_file(path() / "rows.jsonl", "{\"input_ids\":[1,2]}\n\n" + row);
    return token_dataset(path() / "rows.jsonl",
                         {.max_length = max_length,
                          .images = image_settings{.token = 9, .video_token = 8, .side = 2},
                          .image_files = &png_files});
  }

  void check_refused(const std::string& row, std::vector<std::string> mentioned) const {
    mentioned.insert(mentioned.end(), {"rows.jsonl", "line 3"});
    check_mentions(message_of<file_error>([&] { open(row); }), mentioned);
  }
};

constexpr const char* two_images =
    R"({"input_ids":[1,9,9,9,2,9,9,9,9,3],"images":["wide.png","square.png"]})";

}  // namespace

TEST_CASE("a PNG file of any colour type is read as RGB on white") {
  const scratch_folder folder;
  const auto read = [&](unsigned format, const std::vector<std::uint8_t>& bytes) {
    write_png(folder.path() / "a.png", 2, 1, format, bytes);
    CHECK(png_files.size(folder.path() / "a.png") == image_size{.height = 1, .width = 2});
    return doubles(png_files.read(folder.path() / "a.png").rgb);
  };
  using values = std::vector<double>;
  CHECK(read(PNG_FORMAT_RGB, {1, 2, 3, 4, 5, 6}) == values{1, 2, 3, 4, 5, 6});
  CHECK(read(PNG_FORMAT_GRAY, {7, 200}) == values{7, 7, 7, 200, 200, 200});
  CHECK(read(PNG_FORMAT_GA, {7, 255, 7, 0}) == values{7, 7, 7, 255, 255, 255});
  CHECK(read(PNG_FORMAT_RGBA, {1, 2, 3, 255, 0, 0, 255, 51}) == values{1, 2, 3, 204, 204, 255});
}

TEST_CASE("a PNG file's compressed text is not inflated") {
  const scratch_folder folder;
  const auto path = folder.path() / "a.png";
  std::string keyword = "Comment", comment(4 << 20, 'a');
  png_text chunk{};
  chunk.compression = PNG_TEXT_COMPRESSION_zTXt;
  chunk.key = keyword.data();
  chunk.text = comment.data();
  const std::vector<std::uint8_t> pixel{1, 2, 3};
  std::FILE* file = std::fopen(path.c_str(), "wb");
  REQUIRE(file != nullptr);
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  png_init_io(png, file);
  png_set_IHDR(png, info, 1, 1, 8, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE, 0, 0);
  png_set_text(png, info, &chunk, 1);
  png_write_info(png, info);
  png_write_row(png, pixel.data());
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  std::fclose(file);

  const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  const std::size_t before = heap_bytes();
  detail::png_file opened(path);
  CHECK(heap_bytes() < before + comment.size() / 4);
  CHECK(opened.read().rgb == pixel);
}

TEST_CASE("a sequence's images get its runs of image tokens, and are read when they are needed") {
  const pictured_rows files;
  const token_dataset rows = files.open(two_images);
  CHECK(rows[0].images.empty());
  REQUIRE(rows[1].images.size() == 2);
  const image_place wide = rows[1].images[0].place, square = rows[1].images[1].place;
  CHECK((wide.first_token == 1 && wide.rows == 1 && wide.columns == 3));
  CHECK((square.first_token == 5 && square.rows == 2 && square.columns == 2));
  CHECK(rows[1].counted() == 2);  // without labels, all but the images' tokens count

  write_png(files.path() / "square.png", 4, 4, PNG_FORMAT_GRAY, {77});
  CHECK(rows[1].images[1].load()->rgb == std::vector<std::uint8_t>(48, 77));
  const auto failure = [&] { return message_of<file_error>([&] { rows[1].images[1].load(); }); };
  const std::string whole = contents_of(files.path() / "square.png");
  write_file(files.path() / "square.png", whole.substr(0, whole.size() - 20));
  check_mentions(failure(), {"line 3", "square.png", "damaged"});
  write_png(files.path() / "square.png", 2, 8);
  check_mentions(failure(), {"line 3", "square.png", "has changed its size"});
}

TEST_CASE("an image that its header shows to be unfit is refused with the sequence's line") {
  const pictured_rows files;
  write_png(files.path() / "odd.png", 3, 2);
  write_png(files.path() / "huge.png", 4098, 4096, PNG_FORMAT_GRAY, {0});
  write_file(files.path() / "text.png", "This is no picture at all.");
  write_file(files.path() / "empty.png", "");
  const auto with = [](const std::string& images) {
    return R"({"input_ids":[1,9,9,9,2],"images":)" + images + "}";
  };
  files.check_refused(with(R"(["absent.png"])"), {"absent.png", "No such file"});
  files.check_refused(with(R"(["text.png"])"), {"text.png", "no PNG file"});
  files.check_refused(with(R"(["empty.png"])"), {"empty.png", "ends too early"});
  files.check_refused(with(R"(["huge.png"])"), {"4098 x 4096", "the limit is 16777216"});
  files.check_refused(with(R"(["odd.png"])"), {"3 x 2", "multiples of 2"});
  files.check_refused(with(R"(["square.png"])"), {"needs 4 image tokens", "has 3"});
  files.check_refused(with(R"(["wide.png","wide.png"])"), {"needs 3 image tokens", "has 0"});
  files.check_refused(with("[]"), {"belongs to no image"});
  files.check_refused(with("[7]"), {"not a path"});
  files.check_refused(with(R"("wide.png")"), {"not a list"});
  files.check_refused(R"({"input_ids":[1,8,2]})", {"no video"});
}

TEST_CASE("max_length never cuts through an image") {
  const pictured_rows files;
  for (const auto& [limit, tokens, images] :
       {std::tuple{10, 10, 2}, {9, 9, 2}, {8, 5, 1}, {6, 5, 1}, {4, 4, 1}, {3, 1, 0}}) {
    const token_dataset rows = files.open(two_images, limit);
    CHECK(std::ssize(rows[1].ids) == tokens);
    CHECK(std::ssize(rows[1].images) == images);
    CHECK(rows.cut_tokens() == static_cast<std::size_t>(10 - tokens));
  }
  check_mentions(message_of<file_error>(
                     [&] { files.open(R"({"input_ids":[9,9,9,2],"images":["wide.png"]})", 2); }),
                 {"line 3", "starts with an image that is longer than the limit"});
}
