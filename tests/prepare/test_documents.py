"""A long text is tokenized in windows, and gets the tokens of the whole."""

import random
import tracemalloc

import pytest
from berth.preparation import windows
from support import BOS_MODEL, END, MODEL, tokenizer_of
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers


def prose(count):
    words = ["ship", "berth", "quay", "é你", "1234567", " ", "\n\n", "=" * 70, "a" * 333, "</s>"]
    return " ".join(random.Random(0).choices(words, [30] * 7 + [3, 1, 1], k=count))


def trained(kind):
    tokenizer = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    elif kind == "unigram":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:  # as Llama 2's, which never splits a text into words
        tokenizer.normalizer = normalizers.Prepend(" ")
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    options = {"vocab_size": 60, "special_tokens": ["<s>", "</s>"], "show_progress": False}
    tokenizer.train_from_iterator([prose(500)], trainer(**options))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("kind", ["bytes", "unigram", "unsplit"])
def test_windows_give_the_tokens_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 3001)
    tokenize, text = trained(kind), prose(9000) + "a" * 9999 + prose(3000)
    pieces = list(windows.windowed(text.splitlines(keepends=True), tokenize))
    assert [token for piece in pieces for token in piece] == tokenize(text)
    assert len(pieces) > 10


@pytest.mark.parametrize(("model", "end"), [(MODEL, END), (BOS_MODEL, "</s>")])
def test_a_text_file_becomes_rows_that_predict_each_token_once(model, end, prepare, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 3001)
    text = prose(3000).strip()
    rows = [row["input_ids"] for row in prepare(text, name="in.txt", model=model)]
    assert {len(ids) for ids in rows[:-1]} == {1024}
    joined = rows[0][:1] + [token for ids in rows for token in ids[1:]]
    assert joined == tokenizer_of(model)(text + end)["input_ids"]


@pytest.mark.parametrize("end", ["\n", " "])
def test_a_text_files_size_does_not_set_the_memory(end, prepare, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW", 8192)
    monkeypatch.setattr("support.read", lambda path: None)
    source, peaks = prepare.folder / "in.txt", []
    for count in (1000, 9000):
        source.write_text(f"The ship lies at berth seven{end}" * count)
        tracemalloc.start()
        prepare(source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The list of all tokens alone would take 8 bytes a character.
    assert peaks[1] - peaks[0] < 4 * source.stat().st_size
