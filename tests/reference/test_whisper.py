"""examples/whisper.cpp against transformers, on openai/whisper-tiny."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import WhisperForConditionalGeneration

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
import whisper_peers as peer


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The model, and clips for two full steps and a short one."""
    model, clips = peer.download(), tmp_path_factory.mktemp("whisper") / "clips.safetensors"
    peer.write_clips(model, 17, clips)
    return model, clips


def test_it_trains_as_transformers_does_and_saves_what_that_opens(programs, job, tmp_path):
    losses = list(peer.own_steps(programs / "whisper", *job, tmp_path))
    assert len(losses) == 3
    assert losses == pytest.approx(list(peer.peer_steps(*job)), rel=0, abs=1e-4)
    saved, report = WhisperForConditionalGeneration.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values()), report
    data = load_file(job[1])
    with torch.no_grad():
        assert (
            peer.mean_loss(saved, data["input_features"][:8], data["labels"][:8]) < losses[0] - 0.3
        )


def test_it_trains_in_nf4_on_two_ranks(programs, job, tmp_path):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    command = [programs / "whisper", *job, tmp_path, "nf4"]
    printed = subprocess.check_output([*mpirun, *command], text=True)
    losses = [float(line.split()[1]) for line in printed.splitlines()]
    assert losses == pytest.approx(list(peer.own_steps(*command)), rel=0, abs=1e-4)
