#include <berth/io/dataset.hpp>

#include <nlohmann/json.hpp>

#include <fstream>
#include <ranges>

#include "support/test.hpp"

using namespace berth;
using namespace testing;

namespace {

token_dataset read_rows(const std::string& contents, dataset_options options = {.vocabulary = 10}) {
  const scratch_folder folder;
  std::ofstream(folder.path() / "rows.jsonl", std::ios::binary) << contents;
  return token_dataset(folder.path() / "rows.jsonl", options);
}

const std::string first_row = R"({"input_ids":[1,2,3],"labels":[-100,-100,3]})";
const std::string second_row = R"({"input_ids":[4,5]})";

}  // namespace

TEST_CASE("a dataset has its sequences, with the ids as default labels") {
  const token_dataset rows = read_rows(first_row + "\n" + second_row + "\n");
  REQUIRE(rows.size() == 2);
  CHECK(std::ranges::equal(rows[0].ids, std::vector{1, 2, 3}));
  CHECK(std::ranges::equal(rows[1].labels, std::vector{4, 5}));
  CHECK(rows[0].counted() == 1);
  CHECK(rows[1].counted() == 1);
  CHECK(rows.fingerprint() != read_rows(second_row + "\n" + first_row).fingerprint());

  const token_dataset cut = read_rows(first_row + "\n" + second_row, {.max_length = 2});
  CHECK(
      (cut.tokens() == 4 && cut.cut_rows() == 1 && cut.cut_tokens() == 1 && cut[0].counted() == 0));
}

TEST_CASE("files as people save them give the same sequences") {
  const std::uint64_t clean = read_rows(first_row + "\n" + second_row + "\n").fingerprint();
  const std::vector<std::string> files{
      first_row + "\n" + second_row,
      "\xEF\xBB\xBF" + first_row + "\r\n\xEF\xBB\xBF" + second_row + "\r\n",
      first_row + "\r" + second_row + "\r",
      "\n \t\n" + first_row + "  \n\n" + second_row + "\n\n",
      first_row + "\n" +
          R"({"text": "é", "labels": null, "more": {"a": [1]}, "input_ids": [4.0, 5.0]})",
      first_row + "\n" + R"({"input_ids":[4,5,0,0],"attention_mask":[1,1,0,0]})",
      first_row + "\n" +
          R"({"input_ids":[99,4,5],"labels":[99,4,5],"attention_mask":[false,true,true]})"};
  for (const std::string& file : files) {
    CAPTURE(file);
    CHECK(read_rows(file).fingerprint() == clean);
  }
}

TEST_CASE("a bad sequence is refused with its line number") {
  const std::vector<std::pair<std::string, std::string>> faults{
      {R"({"input_ids":[1,10]})", "token id 10 at position 1 is outside the vocabulary of 10"},
      {R"({"input_ids":[1,2],"labels":[1,-1]})", "label -1 at position 1"},
      {R"({"input_ids":[1,2],"labels":[1]})", "2 input_ids, but 1 labels"},
      {R"({"input_ids":[1,2.5]})", "2.5"},
      {R"({"input_ids":[1,"2"]})", "\"2\""},
      {R"({"input_ids":[1,4294967297]})", "4294967297"},
      {R"({"input_ids":[[1,2]]})", "[1,2]"},
      {R"({"input_ids":[]})", "no tokens"},
      {R"({"input_ids":[1],"attention_mask":[1,1]})", "attention_mask"},
      {R"({"input_ids":[1],"attention_mask":[2]})", "attention_mask has 2"},
      {R"({"input_ids":[1,2],"completion_mask":[1]})", "but 1 completion_mask"},
      {R"({"input_ids":[1,2],"assistant_masks":[1,-1]})", "assistant_masks has -1"},
      {R"({"input_ids":[1,2],"position_ids":[0,2]})", "position_ids has 2 after 0"},
      {R"({"input_ids":[1,2],"seq_lengths":[1]})", "seq_lengths add up to 1"},
      {R"({"input_ids":[1,2],"seq_lengths":[1,2000000000]})", "seq_lengths has 2000000000"},
      {R"({"input_ids":[true]})", "input_ids has true"},
      {"7", "not a JSON object"},
      {R"({"text":"hello"})", "input_ids is missing"},
      {R"([{"input_ids":[1]}])", "JSON Lines"},
      {R"({"input_ids":[1,)", "not valid JSON: parse error at column 17"}};
  for (const auto& fault : faults) {
    check_mentions(
        message_of<file_error>([&] { read_rows(first_row + "\r\n\r\n" + fault.first + "\n"); }),
        {"rows.jsonl, line 3", fault.second});
  }
  check_mentions(message_of<file_error>([] { read_rows("\n"); }), {"no sequences"});
  check_mentions(message_of<file_error>([] { read_rows("\xFF\xFE{"); }), {"UTF-16"});
  check_mentions(message_of<file_error>([] { token_dataset{fixtures()}; }), {"directory"});
}

TEST_CASE("a dataset keeps each sequence's other keys, and names the line of a bad one") {
  token_dataset rows =
      read_rows(R"({"input_ids":[1],"group":"007","reward":-0.5,"more":[1]})"
                "\n\n" +
                second_row + "\n" + R"({"input_ids":[1],"group":7.0,"reward":"high","none":null})");
  rows.add({std::vector{1}, std::vector{1}});
  CHECK(rows.extras(0).dump() == R"({"group":"007","more":[1],"reward":-0.5})");
  CHECK(rows.extras(1).dump() == "{}");
  CHECK(rows.number(0, "reward") == -0.5);
  CHECK((rows.name(0, "group") == "007" && rows.name(2, "group") == "7"));
  CHECK((rows.has(2, "group") && !rows.has(2, "none") && !rows.has(3, "group")));
  CHECK(rows.origin(3) == "row 3");
  check_mentions(message_of<file_error>([&] { rows.number(1, "reward"); }),
                 {"rows.jsonl, line 3", "reward is missing"});
  check_mentions(message_of<file_error>([&] { rows.number(2, "reward"); }),
                 {"line 4", R"(reward is "high", not a number)"});
  check_mentions(message_of<file_error>([&] { rows.name(0, "more"); }), {"line 1", "more is [1]"});
  CHECK_THROWS_AS(rows.extras(4), std::out_of_range);
}

TEST_CASE("only tokens that every mask marks count") {
  const token_dataset rows =
      read_rows(R"({"input_ids":[1,2,3,4,5],"labels":[1,2,3,-100,9],)"
                R"("completion_mask":[0,0,1,1,1],"assistant_masks":[true,true,false,true,true]})");
  CHECK(std::ranges::equal(rows[0].labels, std::vector{-100, -100, -100, -100, 9}));
}

TEST_CASE("a packed sequence knows its documents, and learns nothing across their ends") {
  const std::string ids = R"({"input_ids":[1,2,3,4,5],)";
  const std::string packed = ids + R"("position_ids":[0,1,0,1,0]})";
  const token_dataset rows = read_rows(packed + "\n" + second_row);
  CHECK(std::ranges::equal(rows[0].document_starts, std::vector{2, 4}));
  CHECK(std::ranges::equal(rows[0].labels, std::vector{1, 2, -100, 4, -100}));
  CHECK(rows[1].document_starts.empty());
  CHECK(
      std::ranges::equal(read_rows(packed, {.max_length = 4})[0].document_starts, std::vector{2}));

  const std::uint64_t expected = read_rows(packed).fingerprint();
  CHECK(read_rows(ids + R"("seq_lengths":[2,2,1]})").fingerprint() == expected);
  CHECK(read_rows(R"({"input_ids":[0,1,2,3,4,5,0],"attention_mask":[0,1,1,1,1,1,0],)"
                  R"("position_ids":[1,6,7,0,1,0,0]})")
            .fingerprint() == expected);
  CHECK(read_rows(ids + R"("labels":[1,2,-100,4,-100]})").fingerprint() != expected);

  const std::vector two{1, 2};
  check_mentions(message_of<usage_error>([&] { token_dataset().add({two, two, two}); }),
                 {"document start 2"});
}

TEST_CASE("a sequence of a million tokens is read and cut, and an endless line is refused") {
  std::string row = R"({"input_ids":[1)";
  for (int i = 0; i < 1'000'000; ++i) row += ",2";
  const token_dataset rows = read_rows(row + "]}", {.max_length = 8});
  CHECK((rows.tokens() == 8 && rows.cut_tokens() == 999'993));

  const scratch_folder folder;
  const auto path = folder.path() / "rows.jsonl";
  std::ofstream(path) << second_row << '\n';
  std::filesystem::resize_file(path, std::size_t{1} << 36);  // sparse
  check_mentions(message_of<file_error>([&] { token_dataset{path}; }), {"line 2", "64.0 MiB"});
}

TEST_CASE("a shuffled order is a permutation that depends on its seed") {
  const auto order = shuffled_order(100, 1);
  CHECK(order == shuffled_order(100, 1));
  CHECK(order != shuffled_order(100, 2));
  CHECK(std::ranges::is_permutation(order, std::views::iota(std::size_t{0}, std::size_t{100})));
}
