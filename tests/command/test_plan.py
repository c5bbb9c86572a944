"""`berth plan`, from a config.json alone."""

import json
import re

import pytest
from conftest import ROOT

# Llama 3.1 8B's shape: 8,030,261,248 parameters.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def plan(berth):
    def run(*flags, status=0, **more):
        berth.write("config.json", json.dumps(LLAMA | more))
        return berth("plan", "--model", ".", *flags, status=status)

    return run


def test_it_counts_the_weights_and_says_how_to_split(plan):
    [line] = re.findall(r"^ *cuda:0 .*", plan("--gpus", "80GiB", "--batch", 1), re.MULTILINE)
    # In bf16, and with the 41,943,040 parameters of the adapter in float32.
    weights = float(re.search(r"([\d.]+) GiB", line)[1])
    assert weights == pytest.approx((2 * 8_030_261_248 + 4 * 41_943_040) / 2**30, rel=0.02)
    last = plan("--gpus", "4x24GiB", "--recompute").splitlines()[-1]
    split = re.fullmatch(r"it fits, with --devices cuda:0,\S+cuda:3 --split (\S+) --micro.*", last)
    assert sum(map(int, split[1].split(","))) == 32


def test_it_chooses_settings_that_fit_and_then_needs_no_more(plan):
    job = ["--gpus", "16GiB", "--batch", 2]
    last = plan(*job).splitlines()[-1]
    assert "--offload weights" in last
    chosen = last[last.index("--micro-batches") :].split()
    assert plan(*job, *chosen).splitlines()[-1] == last.replace(" ".join(chosen[2:]), "").strip()


def test_each_way_that_it_names_does_fit(plan):
    job = ["--gpus", "16GiB", "--batch", 2, "--no-offload"]
    ways = plan(*job, status=1).split("it would fit with ")[1].strip().split(", or ")
    assert any("--quantize nf4" in way for way in ways)
    for way in ways:
        way = re.sub(r"(\d) such GPUs", r"--gpus \1x16GiB", way)
        assert "it fits" in plan(*job, *way.replace(" and ", " ").split())
    assert "an adapter instead of --full" in plan("--gpus", "48GiB", "--full", status=1)


def compressed(format, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("stored", "like"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "nf4"),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "nf4-double"),
        ({"load_in_8bit": True}, "int8"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "awq", "bits": 4}, "nf4"),
        (compressed("pack-quantized", type="int", num_bits=8, strategy="channel"), "int8"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16), "nf4"),
    ],
)
def test_a_quantized_checkpoint_is_counted_as_such(stored, like, plan):
    job = ["--gpus", "16GiB", "--batch", 1, "--recompute"]
    small = {"num_hidden_layers": 2}
    assert plan(*job, quantization_config=stored, **small).endswith(
        plan(*job, "--quantize", like, **small)
    )


def test_gpt_oss_is_counted_with_only_its_experts_in_mxfp4(berth):
    config = json.loads((ROOT / "tests/fixtures/models/gpt-oss/config.json").read_text())
    berth.write(
        "config.json", json.dumps(config | {"hidden_size": 4096, "intermediate_size": 4096})
    )
    printed = berth("plan", "--model", ".", "--gpus", "8GiB", "--batch", 1, "--lora-rank", 1)
    weights = float(re.search(r"cuda:0 .*?([\d.]+) MiB", printed)[1])
    # Three blocks of eight experts, at 17 bytes for 32 values; the rest is small, and in bf16.
    experts, rest = 3 * 8 * 3 * 4096 * 4096, 4096 * (2 * 260 + 3 * (192 + 8 + 24))
    assert weights == pytest.approx((experts * 17 / 32 + 2 * rest) / 2**20, rel=0.01)


@pytest.mark.parametrize("name", ["gemma4-e", "qwen3.5-moe", "ministral3"])
def test_it_reads_a_multimodal_checkpoint_s_config(name, berth):
    folder = ROOT / "tests/fixtures/models" / name
    config = json.loads((folder / "config.json").read_text())
    blocks = config["text_config"]["num_hidden_layers"]
    assert f"--split {blocks} " in berth("plan", "--model", folder, "--gpus", "8GiB")


@pytest.mark.parametrize(
    ("flags", "more", "cause"),
    [
        (["--gpus", "24"], {}, "--gpus: '24' is not the memory"),
        (["--gpus", "9x24GiB"], {}, "1 to 8 GPUs"),
        (["--gpus", "24GiB", "--max-length", 9000], {}, "context of 8192"),
        (["--gpus", "24GiB"], {"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        (["--gpus", "24GiB"], {"model_type": "bert"}, "bert"),
    ],
)
def test_bad_input_is_named(flags, more, cause, plan, berth):
    plan(*flags, status=1, **more)
    assert cause in berth.said
