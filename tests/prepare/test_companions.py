"""The tokenizer is saved beside the token file, and is read back from an adapter."""

import json
import shutil

import prepare as program
import pytest
from support import BOS_MODEL, END, MODEL, chat, lines, model_with, read, text, tokenizer_of
from transformers import AutoTokenizer

QA = chat("Q", "A")
BOX = "<|box_start|>"
BOXED = "{% for m in messages %}{{ m.role }}:{{ m.content }}" + BOX + "\n{% endfor %}"


def beside(rows):
    return rows.with_name(rows.name + ".tokenizer")


def generation_config(rows):
    return json.loads((beside(rows) / "generation_config.json").read_text())


def adapter_of(folder, base):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    return folder


def test_the_saved_tokenizer_has_the_template_that_made_the_rows(prepare):
    held = prepare.folder / "held" / "eval.jsonl"
    for template in (None, BOXED, None):
        rows = prepare([QA, chat("R", "B")], "--eval", held, template=template) + read(held)
        for path in (prepare.output, held):
            tokenizer = AutoTokenizer.from_pretrained(beside(path))
            ids = tokenizer.apply_chat_template(QA["messages"], return_dict=False)
            assert ids in [row["input_ids"] for row in rows]
            assert tokenizer.chat_template == (template or tokenizer_of(MODEL).chat_template)
            assert (beside(path) / "additional_chat_templates").exists() == (not template)
    assert not list(prepare.folder.rglob(".*"))


def test_the_saved_tokenizer_has_the_names_that_transformers_4_reads(prepare, tmp_path):
    model = tmp_path / "model"
    AutoTokenizer.from_pretrained(BOS_MODEL, extra_special_tokens=[BOX]).save_pretrained(model)
    prepare([QA], model=model)
    settings = json.loads((beside(prepare.output) / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == [BOX]
    assert "extra_special_tokens" not in settings
    assert BOX in AutoTokenizer.from_pretrained(beside(prepare.output)).all_special_tokens


def test_the_stop_tokens_are_the_models_the_tokenizers_and_the_templates(prepare, tmp_path):
    end, box = tokenizer_of(MODEL).convert_tokens_to_ids([END, BOX])
    model = model_with(tmp_path / "model", eos_token_id=7)
    always_opens = BOXED + "<|im_start|>"
    needs_system = "{{ raise_exception('no') if messages[0].role != 'system' }}" + BOXED
    for template in (BOXED, needs_system):
        prepare([QA | {"system": "S"}], model=model, template=template)
        assert generation_config(prepare.output)["eos_token_id"] == [7, end, box]
    prepare([QA], model=model, template=always_opens.replace(BOX, END))
    assert generation_config(prepare.output)["eos_token_id"] == [7, end]
    (model / "generation_config.json").write_text('{"eos_token_id": [5, 6], "top_k": 3}')
    prepare([chat("Q")], "--prompts", model=model, template=BOXED)
    assert generation_config(prepare.output) == {"eos_token_id": [5, 6, end, box], "top_k": 3}
    prepare([{"text": "ab"}], model=model, template=BOXED)
    assert generation_config(prepare.output)["eos_token_id"] == [5, 6, end]


def test_nothing_of_the_users_is_replaced_with_the_tokenizer(prepare):
    prepare([QA], template=BOXED)
    folder = beside(prepare.output)
    assert "is the chat template" in prepare.error(
        [QA], "--chat-template", folder / "chat_template.jinja"
    )
    assert "a file of the model" in prepare.error([QA], model=folder)
    (folder / "notes.txt").write_text("mine")
    assert "has notes.txt from elsewhere" in prepare.error([QA])
    shutil.rmtree(folder)
    shutil.copytree(MODEL, folder)
    assert "from elsewhere" in prepare.error([QA])
    assert (folder / "config.json").exists()


def test_an_adapter_has_its_own_tokenizer_or_its_bases(prepare, tmp_path):
    base = model_with(tmp_path / "base", max_position_embeddings=30)
    adapter = adapter_of(tmp_path / "adapter", base)
    assert prepare([QA], model=adapter) == prepare([QA])
    assert prepare([QA], model=adapter_of(tmp_path / "beside", "base")) == prepare([QA])
    assert "context of 30" in prepare.error([chat("Q", "A" * 30)], model=adapter)
    source, decoded = tmp_path / "tokens.jsonl", tmp_path / "texts.jsonl"
    source.write_text(lines([{"tokens": [64]}]))
    program.main([str(adapter), str(source), str(decoded), "--decode"])
    assert read(decoded) == [{"text": "a"}]

    [row] = prepare([QA], template=BOXED)
    stops = generation_config(prepare.output)
    shutil.copytree(beside(prepare.output), adapter, dirs_exist_ok=True)
    assert prepare([QA], model=adapter) == [row]
    assert text(row) == f"user:Q{BOX}\nassistant:A{BOX}\n"
    assert generation_config(prepare.output) == stops


def test_an_adapter_without_its_base_is_refused(prepare, tmp_path):
    message = prepare.error([QA], model=adapter_of(tmp_path / "lost", tmp_path / "gone"))
    assert f"is an adapter, and its base model {tmp_path / 'gone'} is not a folder" in message
    assert "names no base model" in prepare.error([QA], model=adapter_of(tmp_path / "bare", ""))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_models_cut_off_file_is_named(name, prepare, tmp_path):
    (model_with(tmp_path / "model") / name).write_text('{"eos_token_id": ')
    assert name in prepare.error([QA], model=tmp_path / "model")
