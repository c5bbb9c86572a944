"""Compares the dequantize example with bitsandbytes, PyTorch and the safetensors library."""

import subprocess
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).parents[1] / "fixtures"


def dequantized(programs: Path, model: Path, out: Path, *flags: str) -> dict[str, torch.Tensor]:
    subprocess.run([programs / "dequantize", model, out, *flags], check=True)
    return load_file(out)


def through_berth(
    programs: Path, tensors: dict[str, torch.Tensor], folder: Path, *flags: str
) -> dict[str, torch.Tensor]:
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return dequantized(programs, folder, folder / "out.safetensors", *flags)


def sample_weights() -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    heavy = torch.distributions.StudentT(3).sample(torch.Size([512, 1024]))
    weights = {"normal": torch.randn(1024, 2048), "heavy": heavy, "ragged": torch.randn(33, 77)}
    return {f"{name}.weight": (0.02 * w).bfloat16() for name, w in weights.items()}


def peer_round_trip(weight: torch.Tensor, kind: str) -> torch.Tensor:
    if kind == "int8":
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
        return bnb.int8_vectorwise_dequant(codes, scales)
    if kind == "fp8":
        largest = weight.float().abs().amax(1, keepdim=True)
        return (weight / (largest / 448)).to(torch.float8_e4m3fn).float() * (largest / 448)
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight.float(), blocksize=64, quant_type=kind))


@pytest.mark.parametrize("kind", ["nf4", "fp4", "int8", "fp8"])
def test_quantizing_has_no_more_error_than_the_peer(
    kind: str, programs: Path, tmp_path: Path
) -> None:
    weights = sample_weights()
    ours = through_berth(programs, weights, tmp_path, "--quantize", kind)
    for name, weight in weights.items():
        theirs = peer_round_trip(weight, kind)
        error, peer_error = (float((w.double() - weight).norm()) for w in (ours[name], theirs))
        same = float((ours[name] == theirs).double().mean())
        print(f"{kind} {name}: error / peer's {error / peer_error:.9f}, {same:.4%} equal")
        # A value midway between two levels may go either way, and differ by float rounding.
        assert 0 < error <= peer_error * (1 + 1e-7)
        if kind != "fp8":  # docs/models.md promises these, and for FP8 only the error
            assert same >= (0.9998 if kind == "int8" else 1)


def test_double_quantizing_has_the_error_of_the_peer(programs: Path, tmp_path: Path) -> None:
    weights = sample_weights()
    ours = through_berth(programs, weights, tmp_path, "--quantize", "nf4-double")
    for name, weight in weights.items():
        theirs = bnb.dequantize_4bit(
            *bnb.quantize_4bit(
                weight.float(), blocksize=64, quant_type="nf4", compress_statistics=True
            )
        )
        error, peer_error = (float((w.double() - weight).norm()) for w in (ours[name], theirs))
        close = float(torch.isclose(ours[name], theirs, rtol=1e-5, atol=0).double().mean())
        print(f"nf4-double {name}: error / peer's {error / peer_error:.9f}, {close:.4%} close")
        # The scales' mean is summed in another order, so a scale may get a neighbouring code.
        assert 0 < error <= peer_error * (1 + 1e-4)
        assert close >= 0.99


@pytest.mark.parametrize("block", [64, 256, 4096])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, torch.float16, torch.float32])
def test_reads_what_bitsandbytes_writes(
    block: int, nested: bool, storage: torch.dtype, programs: Path, tmp_path: Path
) -> None:
    weight = sample_weights()["heavy.weight"]
    packed, state = bnb.quantize_4bit(
        weight, blocksize=block, compress_statistics=nested, quant_type="nf4", quant_storage=storage
    )
    tensors = {f"m.weight.{key}": part for key, part in state.as_dict(packed=True).items()}
    ours = through_berth(programs, tensors | {"m.weight": packed}, tmp_path)
    assert torch.equal(ours["m.weight"], bnb.dequantize_4bit(packed, state).float())


@pytest.mark.parametrize(
    "expected", sorted((FIXTURES / "expected").iterdir()), ids=lambda p: p.stem
)
def test_the_example_writes_the_expected_values(
    expected: Path, programs: Path, tmp_path: Path
) -> None:
    ours = dequantized(programs, FIXTURES / "models" / expected.stem, tmp_path / "out.safetensors")
    for name, want in load_file(expected).items():
        assert torch.equal(ours[name], want.float())
