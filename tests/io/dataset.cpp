#include <berth/io/dataset.hpp>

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

TEST_CASE("a dataset has its rows, with the ids as default labels") {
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

TEST_CASE("files as people save them give the same rows") {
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

TEST_CASE("a bad row is refused with its line number") {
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
      {R"({"text":"hello"})", "input_ids is missing"},
      {R"([{"input_ids":[1]}])", "JSON Lines"},
      {R"({"input_ids":[1,)", "not valid JSON: parse error at column 17"}};
  for (const auto& fault : faults) {
    check_mentions(
        message_of<file_error>([&] { read_rows(first_row + "\r\n\r\n" + fault.first + "\n"); }),
        {"rows.jsonl, line 3", fault.second});
  }
  check_mentions(message_of<file_error>([] { read_rows("\n"); }), {"no rows"});
  check_mentions(message_of<file_error>([] { read_rows("\xFF\xFE{"); }), {"UTF-16"});
  check_mentions(message_of<file_error>([] { token_dataset{fixtures()}; }), {"directory"});
}

TEST_CASE("a shuffled order is a permutation that depends on its seed") {
  const auto order = shuffled_order(100, 1);
  CHECK(order == shuffled_order(100, 1));
  CHECK(order != shuffled_order(100, 2));
  CHECK(std::ranges::is_permutation(order, std::views::iota(std::size_t{0}, std::size_t{100})));
}
