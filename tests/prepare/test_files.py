"""However a file was saved, it gives the same rows, or an error that names the line."""

import csv
import datetime
import gzip
import io
import json
import os

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from berth.preparation import files
from support import END, FIXTURES, chat, lines, text

CHATS = [chat("Café?\u2028", "Oui ☕\r\n你好"), chat("[1], {2}", 'a "b"\n')]
CLEAN = lines(CHATS)
INDENTED = json.dumps(CHATS, indent=2)

CELLS = ["007", "NA", "null", "1e3", "True", " 4.10 ", "a;b,c\td|e", 'say "hi"', "two\n\nlines"]
CELLS += ["cr\r\nlf", "=1+1", "# no comment", '[{"role": "user", "content": "x"}]']


def table(rows, delimiter=",", **how):
    file = io.StringIO(newline="")
    csv.writer(file, delimiter=delimiter, **how).writerows(rows)
    return file.getvalue()


def parquet(data):
    file = io.BytesIO()
    data = pyarrow.Table.from_pylist(data) if isinstance(data, list) else data
    pyarrow.parquet.write_table(data, file)
    return file.getvalue()


SAVED = {
    "windows.jsonl": "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
    "mac.jsonl": CLEAN.replace("\n", "\r").rstrip(),
    "joined.jsonl": "".join("\ufeff" + lines([one]) for one in CHATS),
    "commas.jsonl": CLEAN.replace("\n", ",\n"),
    "one-line.jsonl": CLEAN.replace("\n", ""),
    "little.jsonl": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "big.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "lines.json": CLEAN,
    "lines.csv": CLEAN,
    "array.jsonl": json.dumps(CHATS),
    "array": INDENTED,
    "indented.JSON": "".join(json.dumps(one, indent=1) for one in CHATS),
    "wide.json.gz": gzip.compress(INDENTED.encode("utf-16")),
    "packed.jsonl": gzip.compress(CLEAN.encode()),
    "unpacked.jsonl.gz": CLEAN,
    "cells.csv": table([["messages"], *([json.dumps(one["messages"])] for one in CHATS)]),
    "train-00000": parquet(CHATS),
    "in.parquet.gz": gzip.compress(parquet(CHATS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_chats_give_the_same_rows_however_they_were_saved(name, prepare):
    assert prepare(SAVED[name], name=name) == prepare(CHATS)


def test_the_input_may_be_a_pipe(prepare):
    source, sink = os.pipe()
    os.write(sink, CLEAN.encode())
    os.close(sink)
    assert prepare(FIXTURES / f"/dev/fd/{source}") == prepare(CHATS)
    os.close(source)


ALPACA = [["instruction", "output"], *([cell, cell] for cell in CELLS)]
TABLES = {
    "plain.csv": table(ALPACA),
    "semicolons.csv": "\ufeff" + table(ALPACA, ";"),
    "quoted.csv.gz": gzip.compress(table(ALPACA, quoting=csv.QUOTE_ALL).encode()),
    "tabs.tsv": table(ALPACA, "\t"),
    "excel.txt": table(ALPACA, "\t").encode("utf-16"),
    "bars": table(ALPACA, "|"),
    "hint.csv": "sep=;\r\n" + table(ALPACA, ";"),
    "title.csv": "Questions,\n\n" + table(ALPACA) + ",\n\n",
    "capitals.csv": table([["Instruction ", "OUTPUT"], *ALPACA[1:]]),
    "index.csv": table([[number or "", *row] for number, row in enumerate(ALPACA)]),
    "joined.csv": table(ALPACA[:3]) + "\ufeff" + table(ALPACA[:1] + ALPACA[3:]),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_cell_stays_its_text(name, prepare):
    assert prepare(TABLES[name], name=name) == prepare([chat(cell, cell) for cell in CELLS])


def test_a_single_column_needs_no_quotes_for_commas(prepare):
    rows = prepare('text\na, b\n"c;\nd"\n', name="in.csv")
    assert [text(row) for row in rows] == ["a, b" + END, "c;\nd" + END]


def test_a_cell_may_be_huge(prepare):
    rows = prepare(table([["id", "text"], ["01", "word\n" * 30_000]]), name="in.txt")
    assert sum(len(row["input_ids"]) - 1 for row in rows) == 150_000
    assert rows[0]["id"] == "01"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", "Ship name\nOsprey\n"),
        ("a.txt", "ship,berth\nOsprey,2\n"),
        ("a", "a b\tc\n1\t2\n"),
    ],
)
def test_a_table_is_never_one_document(name, data, prepare):
    assert "has no column such as" in prepare.error(data, name=name)
    assert text(prepare(data, "--format", "text", name=name)[0]) == data.strip() + END


@pytest.mark.parametrize(
    "document", ["Yes, sir\nNo, sir", "\tx = 1\n\ty = 2", "[1] A note", "text\nmore", "a,b"]
)
def test_prose_is_one_document(document, prepare):
    for data in (document, (document + "\n").replace("\n", "\r\n").encode("utf-16")):
        assert [text(row) for row in prepare(data, name="in.txt")] == [document + END]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_that_is_read_in_parts_is_the_same_line(end, prepare, monkeypatch):
    cells = ["x" * count for count in range(1, 20)]
    monkeypatch.setattr(files, "PART", 8)
    rows = prepare(end.join(["text", *cells]), name="in.csv")
    assert [text(row) for row in rows] == [cell + END for cell in cells]
    [row] = prepare(end.join(["", *cells, "", "y", "", ""]), name="in.txt")
    assert text(row) == "\n".join([*cells, "", "y"]) + END


def test_another_encoding_is_read_when_it_is_named(prepare):
    data = "text\nCafé €\n".encode("cp1252")
    assert "in.csv:2: this is not UTF-8" in prepare.error(data, name="in.csv")
    assert text(prepare(data, "--encoding", "cp1252", name="in.csv")[0]) == "Café €" + END


def test_parquets_null_members_do_not_reach_the_template(prepare):
    def calling(**arguments):
        call = {"function": {"name": "tide", "arguments": arguments}}
        tool = {"function": {"name": "tide", "parameters": dict.fromkeys(arguments, "string")}}
        return chat("When?", {"role": "assistant", "tool_calls": [call]}, tools=[tool])

    records = [calling(port="Hull"), calling(day="Monday"), chat("a", "b", tools=None)]
    how = {"template": "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"}
    assert prepare(parquet(records), name="in.parquet", **how) == prepare(records, **how)


def test_parquets_own_types_become_json(prepare):
    scores = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    columns = {"text": ["ab"], "day": [datetime.date(2020, 1, 2)], "raw": [b"\xff"], "by": scores}
    [row] = prepare(parquet(pyarrow.table(columns)), name="in.parquet")
    assert row == {"input_ids": [64, 65, 258], "day": "2020-01-02", "by": {"a": 1}}
    assert 'the key "raw" is not kept' in prepare.said


GOOD = '{"text": "good"}\n'
DAMAGED = {
    "cut.jsonl": (GOOD + '\n{"text": "cut\n' + GOOD, "cut.jsonl:3: this is not JSON"),
    "open.jsonl": (GOOD + '{"text": "a"\n' + GOOD * 9, "open.jsonl:2: this is not JSON"),
    "cut.json": (f'[\n{GOOD},\n{{\n"text":\n', "cut.json:4: this is not JSON"),
    "comma.json": (f"[{GOOD},\n", "comma.json:2: the file is cut off"),
    "short.json": (INDENTED[:-1], "the file is cut off"),
    "line.json": (json.dumps(CHATS)[:-1], "line.json:1: the file is cut off"),
    "second.jsonl": (f"[{GOOD}][{GOOD}", "second.jsonl:2: the file is cut off"),
    "tail.json": (f"{GOOD},{GOOD}]", 'tail.json:3: this "]" closes no array'),
    "cut.txt.gz": (gzip.compress(b"line\n" * 9999)[:-9], "the gzip file is damaged"),
    "nameless.csv": ("prompt,,completion\na,b,c\n", 'nameless.csv:2: column 2 has "b"'),
    "late.json": (INDENTED[:-1] + ",\n7]", f"late.json:{INDENTED.count(chr(10)) + 2}: expected an"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "deep.jsonl:1: this JSON cannot be read"),
    "latin.jsonl": (GOOD.encode() * 999 + b'{"text": "caf\xe9"}', ":1000: this is not UTF-8"),
    "half.jsonl": ('{"text": "a\\ud83d"}', "half of a surrogate pair"),
    "empty.jsonl": ("", "gives no row"),
    "empty.csv": ("", "gives no row"),
    "empty.txt": ("\n", "gives no row"),
    "binary.txt": (b"hello\n\0\0", "binary.txt:2: this is not text"),
    "cut.jsonl.gz": (gzip.compress(CLEAN.encode())[:-9], "the gzip file is damaged"),
    "cut.parquet": (parquet(CHATS)[:-9], "cannot be read as Parquet"),
    "bad.parquet": (parquet([{"text": 0.5}]), 'row 1: "text" must be a string'),
    "book.xlsx": (b"PK", ".xlsx files are not read"),
    "long.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', "long.csv:4: the row has 3 cells"),
    "short.csv": ("prompt,completion\na\n", "short.csv:2: the row has 1 cells"),
    "quote.csv": ('text\na\n"b\nc\n', "quote.csv:3: a quote in this row is not closed"),
    "twice.csv": ("text,Text\na,b\n", 'two columns are named "text"'),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_refused_with_the_cause(name, prepare):
    data, cause = DAMAGED[name]
    assert cause in prepare.error(data, name=name)


def save_to_disk(folder, *shards):
    """The files of datasets' `Dataset.save_to_disk` that hold its rows."""
    folder.mkdir(parents=True)
    names = [f"data-{index:05}-of-{len(shards):05}.arrow" for index in range(len(shards))]
    for name, records in zip(names, shards, strict=True):
        table = pyarrow.Table.from_pylist(records)
        with pyarrow.ipc.new_stream(folder / name, table.schema) as file:
            file.write_table(table)
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    return folder


def test_a_saved_dataset_gives_the_rows_of_its_training_split(prepare, tmp_path):
    records = [chat(f"Q{number}", "A") for number in range(3)]
    expected, saved = prepare(records), tmp_path / "saved"
    assert prepare(save_to_disk(saved / "train", records[:2], records[2:])) == expected
    assert "not one that datasets' save_to_disk wrote" in prepare.error(saved)
    (saved / "dataset_dict.json").write_text('{"splits": ["test", "train"]}')
    assert prepare(saved) == expected and 'the split "train"' in prepare.said
    (saved / "dataset_dict.json").write_text('{"splits": ["test", "valid"]}')
    assert 'has no split "train"' in prepare.error(saved)
    shard = saved / "train/data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:-30])
    assert f"{shard}: this cannot be read as Arrow" in prepare.error(saved / "train")


def test_question_and_answer_columns_make_chats(prepare):
    expected = prepare([chat("Where?\n\nAt sea.", "007")])
    assert prepare("Question,Context,Answer\nWhere?,At sea.,007\n", name="in.csv") == expected
    assert prepare([{"question": "Where?", "context": "At sea.", "answer": "007"}]) == expected
