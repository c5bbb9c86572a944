"""`berth plan`, from a config.json alone."""

import json
import re

import pytest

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


def test_each_way_that_it_names_does_fit(plan):
    job = ["--gpus", "16GiB", "--batch", 2]
    ways = plan(*job, status=1).split("it would fit with ")[1].strip().split(", or ")
    assert any("--quantize nf4" in way for way in ways)
    for way in ways:
        way = re.sub(r"(\d) such GPUs", r"--gpus \1x16GiB", way)
        assert "it fits" in plan(*job, *way.replace(" and ", " ").split())
    assert "an adapter instead of --full" in plan("--gpus", "48GiB", "--full", status=1)


def test_a_quantized_checkpoint_is_counted_as_such(plan):
    job = ["--gpus", "12GiB", "--batch", 1, "--recompute"]
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert plan(*job, quantization_config=stored).endswith(plan(*job, "--quantize", "nf4"))


@pytest.mark.parametrize(
    ("flags", "more", "cause"),
    [
        (["--gpus", "24"], {}, "--gpus: '24' is not the memory"),
        (["--gpus", "9x24GiB"], {}, "1 to 8 GPUs"),
        (["--gpus", "24GiB", "--max-length", 9000], {}, "context of 8192"),
        (["--gpus", "24GiB"], {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        (["--gpus", "24GiB"], {"model_type": "bert"}, "bert"),
    ],
)
def test_bad_input_is_named(flags, more, cause, plan, berth):
    plan(*flags, status=1, **more)
    assert cause in berth.said
