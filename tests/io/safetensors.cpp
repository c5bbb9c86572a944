#include <berth/io/detail/json.hpp>
#include <berth/io/safetensors.hpp>
#include <berth/ops/layout.hpp>
#include <berth/tensor/create.hpp>
#include <berth/tensor/host.hpp>

#include <random>

#include "io/forge.hpp"

using namespace berth;
using namespace testing;

DEVICE_TEST("what the writer saves comes back bit for bit, for any names and shapes") {
  const scratch_folder scratch;
  const auto path = scratch.path() / "a.safetensors";
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    safetensors_writer writer;
    std::map<std::string, forged> want;
    const std::vector<std::string> odd{"", "\"", "\\", "\n\x01", "é日本", "{[,", " "};
    for (auto count = random() % 8; count-- > 0;) {
      const std::string name = odd[random() % odd.size()] + std::to_string(count);
      shape extents;
      for (auto rank = random() % 5; rank-- > 0;) extents.push_back(static_cast<int>(random() % 6));
      const auto add = [&]<class T>(const char* type, T /*kind*/) {
        std::vector<T> values(static_cast<std::size_t>(extents.elements()));
        for (T& value : values)
          value =
              detail::same_bits<std::array<T, 8 / sizeof(T)>>(random() * 0x9E3779B97F4A7C15U)[0];
        writer.add(name, from_vector<T, D>(values, extents));
        want[name] = {type, extents, bytes_of(values)};
      };
      switch (random() % 4) {
        case 0: add("F32", 0.0F); break;
        case 1: add("BF16", bf16{}); break;
        case 2: add("I64", std::int64_t{}); break;
        default: add("U8", std::uint8_t{});
      }
    }
    const std::string& note = odd[seed % odd.size()];
    if (seed % 2 == 0) writer.set_metadata(note, note);
    writer.save(path);

    const safetensors_file file(path);
    CHECK(file.names().size() == want.size());
    CHECK(file.metadata().size() == 1 - seed % 2);
    if (seed % 2 == 0) CHECK(file.metadata().at(note) == note);
    for (const auto& [name, tensor] : want) {
      CHECK(file.dtype_of(name) == tensor.dtype);
      CHECK(file.shape_of(name) == tensor.shape);
      CHECK(bytes_of(file.raw(name)) == tensor.data);
      if (tensor.dtype == "BF16")
        CHECK(bytes_of(to_vector(file.load<bf16, D>(name))) == tensor.data);
    }
  }
}

DEVICE_TEST("loading converts to the type asked for, or says what does not fit") {
  const scratch_folder scratch;
  std::vector<float> ramp(100'000);  // several pieces of the conversion
  for (std::size_t i = 0; i < ramp.size(); ++i) ramp[i] = static_cast<float>(i % 251);
  write_file(scratch.path() / "a",
             file_of({{"bool", {"BOOL", {3}, {0, 1, 1}}},  // leaves the others unaligned
                      {"f32", {"F32", {ramp.size()}, bytes_of(ramp)}},
                      {"f64", {"F64", {2}, bytes_of<double>({0.1, 1e6})}},
                      {"f8", {"F8_E4M3", {1}, "a"}},
                      {"i64", {"I64", {2}, bytes_of<std::int64_t>({-100, 70000})}}}));
  const safetensors_file file(scratch.path() / "a");
  CHECK(doubles(to_vector(file.load<bf16, D>("f32"))) == doubles(ramp));
  CHECK(doubles(to_vector(file.load<f16, D>("f32"))) == doubles(ramp));
  CHECK(to_vector(file.load<float, D>("f64")) == std::vector{0.1F, 1e6F});
  CHECK(file.raw<double>("f64") == std::vector{0.1, 1e6});
  CHECK(to_vector(file.load<std::int32_t, D>("i64")) == std::vector{-100, 70000});
  CHECK(to_vector(file.load<float, D>("bool")) == std::vector{0.0F, 1.0F, 1.0F});
  check_mentions(message_of<file_error>([&] { file.load<f16, D>("f64"); }),
                 {"f64", "1e+06", "f16"});
  check_mentions(message_of<file_error>([&] { file.load<std::int8_t, D>("i64"); }),
                 {"70000", "i8"});
  check_mentions(message_of<file_error>([&] { file.load<std::int32_t, D>("f32"); }),
                 {"F32", "i32"});
  check_mentions(message_of<file_error>([&] { file.load<float, D>("f8"); }), {"F8_E4M3"});
  check_mentions(message_of<file_error>([&] { file.load<float, D>("absent"); }),
                 {"no tensor absent"});
  check_mentions(message_of<usage_error>([&] { file.raw<float>("f64"); }), {"F64", "4 bytes"});
}

DEVICE_TEST("a failed save leaves the earlier file whole, and nothing else behind") {
  const scratch_folder scratch;
  const auto path = scratch.path() / "a";
  safetensors_writer writer;
  writer.add("x", transpose(from_vector<float, D>({1, 2, 3, 4}, {2, 2})));
  writer.add("y", {3}, [] { return zeros<float, Other>({3}); });
  writer.save(path);
  const std::string before = contents_of(path);
  CHECK(safetensors_file(path).raw<float>("x") == std::vector<float>{1, 3, 2, 4});

  writer.add("z", {3}, [] { return zeros<float, D>({4}); });
  check_mentions(message_of<usage_error>([&] { writer.save(path); }), {"z", "[3]", "[4]"});
  CHECK(contents_of(path) == before);
  CHECK(std::distance(std::filesystem::directory_iterator(scratch.path()), {}) == 1);
  check_mentions(message_of<usage_error>([&] { writer.add("x", zeros<float, D>({})); }),
                 {"x", "taken"});
  check_mentions(message_of<file_error>([&] { writer.save(scratch.path() / "no/a"); }),
                 {"no/a", "No such"});
  check_mentions(message_of<file_error>([&] { writer.save(scratch.path()); }),
                 {"not a regular file"});
}

TEST_CASE("a damaged or foreign file is refused, with its name and the cause") {
  const auto entry = [](const std::string& name, const std::string& extents,
                        const std::string& range) {
    return '"' + name + R"(":{"dtype":"U8","shape":)" + extents + R"(,"data_offsets":)" + range +
           "}";
  };
  const auto one = [&](const std::string& extents, const std::string& range,
                       const char* data = "") {
    return with_length("{" + entry("a", extents, range) + "}", data);
  };
  const std::string a = entry("a", "[1]", "[0,1]");
  std::string crowd = "{";
  for (int i = 0; i < 500'002; ++i) crowd += "\"\":0,";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "truncated"},
      {bytes_of<std::uint64_t>({50}) + "{}", "truncated 50"},
      {bytes_of<std::uint64_t>({100'000'001}) + "{}", "limit 100000000"},
      {bytes_of<std::int64_t>({-1}) + "{}", "limit"},
      {std::string("GGUF\3\0\0\0\1\1", 10), "GGUF"},
      {std::string("PK\3\4\0\0\10\10\0\0", 10), "pickle"},
      {"\x80\x02\x8a\nl\xfc\x9c"
       "F\xf9",
       "pickle"},
      {with_length(""), "JSON"},
      {with_length("[]"), "object"},
      {with_length(std::string("{}\0x", 4)), "zero"},
      {with_length("{\"\xff\":1}"), "JSON UTF-8"},
      {with_length(R"({"a\n":1})"), "a? object"},
      {with_length(std::string(100'000, '[')), "nested limit"},
      {with_length(crowd + "}"), "500000 limit"},
      {with_length("{" + a + "," + a + "}", "x"), "duplicate"},
      {with_length("{" + entry("a", "[1],\"shape\":[1]", "[0,1]") + "}", "x"), "twice"},
      {with_length("{" + a + "," + entry("b", "[1]", "[0,1]") + "}", "x"), "overlaps"},
      {with_length(R"({"__metadata__":{"a":1}})"), "__metadata__ string"},
      {with_length(R"({"a":{"dtype":"Q4"}})"), "dtype Q4"},
      {one("[-1]", "[0,0]"), "shape"},
      {one("[1.5]", "[0,1]", "x"), "shape"},
      {one("[1,1,1,1,1,1,1]", "[0,1]", "x"), "shape 6"},
      {one("[4294967296,4294967296]", "[0,0]"), "shape"},
      {one("[1]", "[1,0]", "x"), "data_offsets"},
      {one("[1]", "[0]", "x"), "data_offsets"},
      {one("[2]", "[0,1]", "x"), "[2] span"},
      {one("[1]", "[1,2]", "xx"), "owns"},
      {one("[1]", "[0,1]", "xx"), "follow"},
      {one("[2]", "[0,2]", "x"), "truncated"}};
  const scratch_folder scratch;
  const auto path = scratch.path() / "weights";
  for (const auto& [bytes, words] : cases) {
    write_file(path, bytes);
    check_mentions(message_of<file_error>([&] { safetensors_file{path}; }),
                   words_of("weights " + words));
  }
  write_file(path, with_length("{\"__metadata__\":null," + a + "}   ", "x"));
  const safetensors_file file(path);
  CHECK(file.names() == std::vector<std::string>{"a"});
  std::filesystem::resize_file(path, 8);
  check_mentions(message_of<file_error>([&] { file.raw("a"); }), {"became shorter"});
}

TEST_CASE("JSON files may have a byte-order mark, and have limits") {
  const scratch_folder scratch;
  const auto path = scratch.path() / "a.json";
  const auto refusal = [&] {
    return message_of<file_error>([&] { detail::read_json_file(path); });
  };
  check_mentions(refusal(), {"a.json", "No such file"});
  write_file(path, "\xEF\xBB\xBF{\r\n\"a\": \"\\\"" + std::string(99, '[') + "\"}\r\n");
  CHECK(detail::string_in(detail::member(detail::read_json_file(path), "a")).size() == 100);
  write_file(path, "{\n\"a\": 1,\n}");
  check_mentions(refusal(), {"a.json", "line 3"});
  write_file(path, std::string(65, '[') + std::string(65, ']'));
  check_mentions(refusal(), {"a.json", "65", "limit is 64"});
  write_file(path, "[" + std::string(1'000'000, ','));
  check_mentions(refusal(), {"a.json", "1000000"});
  std::filesystem::resize_file(path, (64 << 20) + 1);
  check_mentions(refusal(), {"a.json", "64.0 MiB"});
}
