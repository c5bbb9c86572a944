"""Chats with images."""

import base64
import io
import json
import shutil
import struct
from argparse import Namespace

import draw_shapes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from berth import row_cache
from berth.preparation.model import open_model
from PIL import Image
from support import assistant, chat, lines, model_with, read, text, user

PAD = "<|image_pad|>"
IMAGE = draw_shapes.WORDS.index(PAD)
RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A token has 8 x 8 pixels, and an image at most 9 tokens."""
    folder = tmp_path_factory.mktemp("shapes") / "model"
    draw_shapes.write_model(folder)
    return folder


@pytest.fixture
def see(prepare, model):
    Image.new("RGB", (16, 8), RED).save(prepare.folder / "red.png")
    Image.new("RGB", (24, 24), BLUE).save(prepare.folder / "blue é.bmp")
    return lambda data, *flags, **how: prepare(data, *flags, model=model, **how)


def shown(source, **how):
    return {"type": "image", "image": source, **how}


def asking(*parts, **more):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return chat(user(parts), assistant("square"), **more)


def pictures(prepare, row):
    return [Image.open(prepare.folder / path).copy() for path in row["images"]]


def test_each_image_gets_its_tokens_and_a_png_file(see, prepare, model):
    both, plain = see(
        [asking("What", shown("red.png"), "is", shown("blue é.bmp")), chat("What", "circle")]
    )
    start, end = "<|vision_start|>", "<|vision_end|>"
    want = f"What {start} {f'{PAD} ' * 2}{end} is {start} {f'{PAD} ' * 9}{end}"
    assert want in text(both, model)
    learnt = [draw_shapes.WORDS[label] for label in both["labels"] if label != -100]
    assert learnt == ["square", "<|im_end|>"]
    assert [(one.size, one.getpixel((0, 0))) for one in pictures(prepare, both)] == [
        ((16, 8), RED),
        ((24, 24), BLUE),
    ]
    assert all(path.startswith("out.images/") for path in both["images"])
    assert "images" not in plain


def test_every_way_to_give_an_image_makes_the_same_row(see, prepare):
    want = see([asking(shown("red.png"), "What")])
    data = (prepare.folder / "red.png").read_bytes()
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    turns = [{"from": "human", "value": "<image>What"}, {"from": "gpt", "value": "square"}]
    for record in (
        asking({"type": "image_url", "image_url": {"url": url}}, "What"),
        asking({"type": "image", "path": str(prepare.folder / "red.png")}, "What"),
        asking(shown((prepare.folder / "red.png").as_uri()), "What"),
        asking({"type": "image"}, "What", images=["red.png"]),
        chat("What", "square", image="red.png"),
        {"conversations": turns, "image": "red.png"},
    ):
        assert see([record]) == want, record
    parts = [{"type": "image", "text": None}, {"type": "text", "text": "What"}]
    answer = [{"type": "text", "text": "square"}]
    embedded = chat(user(parts), assistant(answer), images=[{"bytes": data, "path": "gone.png"}])
    pq.write_table(pa.Table.from_pylist([embedded]), prepare.folder / "in.parquet")
    assert see(prepare.folder / "in.parquet") == want


def test_an_image_is_upright_on_white_and_within_the_limit(see, prepare):
    def prepared(image, name, *flags, **how):
        image.save(prepare.folder / name, **how)
        return pictures(prepare, see([asking(shown(name), "What")], *flags)[0])[0]

    lying = Image.new("RGB", (16, 8), RED)
    lying.paste(BLUE, (8, 0, 16, 8))
    turn = Image.Exif()
    turn[0x0112] = 6  # clockwise
    upright = prepared(lying, "turned.png", exif=turn)
    assert (upright.size, upright.getpixel((0, 0)), upright.getpixel((0, 15))) == (
        (8, 16),
        RED,
        BLUE,
    )
    assert prepared(Image.new("RGBA", (8, 8)), "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert prepared(Image.new("I;16", (8, 8), 0x8000), "deep.png").getpixel((0, 0)) == (128,) * 3
    assert prepared(Image.new("CMYK", (100, 100)), "print.jpg").size == (24, 24)
    assert prepared(Image.new("L", (100, 100)), "grey.webp", "--max-pixels", 256).size == (16, 16)


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "kind", "black", "white", "top"),
    [
        ("a.png", "u2", 0, 65535, 255),
        ("a.png", "u2", 0, 32767, 127.5),
        ("a.png", "u2", 0, 4095, 255),
        ("a.pgm", "u2", 0, 65535, 255),
        ("a.tif", ">u2", 0, 65535, 255),
        ("a.tif", "i4", 0, 255, 255),
        ("a.tif", "i4", 0, 65535, 255),
        ("a.tif", "i4", 0, 2**31 - 1, 255),
        ("a.tif", "i4", -1000, 3000, 255),
        ("a.tif", "f4", 0, 1, 255),
        ("a.tif", "f4", 0, 0.5, 127.5),
        ("a.tif", "f4", 0, 1.02, 255),
        ("a.tif", "f4", 0, 255, 255),
        ("a.pfm", "f4", -1, 1, 255),
    ],
)
def test_a_deep_image_keeps_its_greys(see, prepare, name, kind, black, white, top):
    Image.fromarray((black + RAMP * (white - black)).astype(kind)).save(prepare.folder / name)
    [image] = pictures(prepare, see([asking(shown(name), "What")])[0])
    assert np.abs(np.asarray(image) - RAMP[..., None] * top).max() <= 1


def test_a_deep_tiff_may_be_unsigned_or_inverted_or_have_holes(see, prepare):
    def greys(data):
        (prepare.folder / "a.tif").write_bytes(data)
        return np.asarray(pictures(prepare, see([asking(shown("a.tif"), "What")])[0])[0])[..., 0]

    def tiff(values, tag=None, old=0, new=0):
        file = io.BytesIO()
        Image.fromarray(values).save(file, "TIFF")
        entries = [struct.pack("<HHII", tag or 0, 3, 1, value) for value in (old, new)]
        return file.getvalue().replace(*entries)

    want = np.rint(RAMP * 255)
    assert (greys(tiff((RAMP * (2**32 - 1)).astype("u4").view("i4"), 339, 2, 1)) == want).all()
    assert (greys(tiff((RAMP * 65535).astype("u2"), 262, 1, 0)) == 255 - want).all()
    holes = RAMP.astype("f4")
    holes[0, 0], holes[-1, -1] = np.nan, np.inf
    assert (greys(tiff(holes)) == want).all()


def test_an_image_gets_the_size_that_its_part_asks_for(see, prepare):
    def size(*parts, **more):
        return pictures(prepare, see([asking(*parts, "What", **more)])[0])[0].size

    assert size(shown("blue é.bmp", resized_height=16, resized_width=25)) == (24, 16)
    assert size(shown("blue é.bmp", max_pixels=256)) == (16, 16)
    assert size({"type": "image", "max_pixels": 256}, images=["blue é.bmp"]) == (16, 16)
    assert size(shown("red.png", min_pixels=512)) == (32, 16)


def test_a_model_that_does_not_resize_needs_whole_tokens(see, prepare, model, tmp_path):
    file = model_with(tmp_path / "fixed", model) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"do_resize": False}))
    Image.new("RGB", (20, 16)).save(tmp_path / "odd.png")
    records = [asking(shown("odd.png"), "What")]
    assert "multiples of 8" in prepare.error(records, model=file.parent)
    [row] = prepare(records, "--max-pixels", 256, model=file.parent)
    assert pictures(prepare, row)[0].size == (16, 16)


def test_the_limit_on_pixels_goes_with_the_rows(see, prepare, model):
    records = [asking(shown("blue é.bmp"), "What")]
    rows = see(records, "--max-pixels", 256)
    trained = model_with(prepare.folder / "trained", model)
    shutil.copytree(prepare.folder / "out.jsonl.tokenizer", trained, dirs_exist_ok=True)
    assert prepare(records, model=trained) == rows != see(records)


def test_length_never_cuts_through_an_image(see, prepare):
    turns = [user([shown("red.png")]), "square", user([shown("blue é.bmp")]), "circle"]
    (row,) = see([chat(*turns)], "--length", 18)
    assert row["input_ids"].count(IMAGE) == 2
    assert len(row["images"]) == len(list((prepare.folder / "out.images").iterdir())) == 1


def test_prompts_and_rows_for_evaluation_find_their_images(see, prepare):
    records = [asking(shown("red.png"), "What"), asking(shown("blue é.bmp"), "What")]
    assert [row["input_ids"].count(IMAGE) for row in see(records, "--prompts")] == [2, 9]
    other = prepare.folder / "apart" / "eval.jsonl"
    other.parent.mkdir()
    see(records, "--eval", other, "--eval-share", 0.5)
    (row,) = read(other)
    assert (other.parent / row["images"][0]).exists()


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (asking(shown("absent.png")), ["absent.png", "No such file"]),
        (asking(shown("cut.png")), ["cut.png", "truncated"]),
        (asking(shown("in.jsonl")), ["no format that Pillow reads"]),
        (asking(shown("thin.png")), ["300 x 1", "aspect ratio"]),
        (asking(shown("red.png", resized_height=8)), ['both "resized_height" and']),
        (asking(shown("red.png", max_pixels="many")), ['"max_pixels" must be a positive']),
        (asking(shown("huge.png")), ["huge.png", "limit"]),
        (asking(shown("https://example.invalid/a.png")), ["is not downloaded"]),
        (asking({"type": "video", "video": "a.mp4"}), ["video is not read"]),
        (chat("What", "square", videos=["a.mp4"]), ["video is not read"]),
        (asking({"type": "image"}, "What"), ["places for 1 images", "lists 0"]),
        (asking(shown("red.png"), PAD), ["1 images, but 2 image tokens"]),
    ],
)
def test_a_bad_image_is_reported_with_its_line(see, prepare, model, record, words):
    data = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(data, "PNG")
    (prepare.folder / "cut.png").write_bytes(data.getvalue()[:500])
    Image.new("L", (300, 1)).save(prepare.folder / "thin.png")
    if "huge" in json.dumps(record):
        Image.new("1", (14000, 14000)).save(prepare.folder / "huge.png")
    message = prepare.error([asking(shown("red.png"), "What"), record], model=model)
    for word in ["in.jsonl:2", *words]:
        assert word in message


def test_a_model_without_a_tower_refuses_images(prepare):
    assert "only a Qwen2.5-VL model" in prepare.error([asking(shown("red.png"), "What")])


def test_cached_rows_are_made_again_when_an_image_changes(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BERTH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "in.jsonl").write_text(lines([asking("What", shown("a.png"))]))
    flags = Namespace(**row_cache.data_flags())

    def cached():
        rows = row_cache.token_rows(tmp_path / "in.jsonl", open_model(str(model)), flags).data
        colour = Image.open(rows.parent / read(rows)[0]["images"][0]).getpixel((0, 0))
        return colour, "wrote" in capsys.readouterr().err

    Image.new("RGB", (16, 8), RED).save(tmp_path / "a.png")
    assert [cached(), cached()] == [(RED, True), (RED, False)]
    Image.new("RGB", (16, 16), BLUE).save(tmp_path / "a.png")
    assert cached() == (BLUE, True)
