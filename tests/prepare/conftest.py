"""Tests of examples/prepare.py that need neither PyTorch nor a download: `tests/run --prepare`."""

import os
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
sys.path[:0] = [str(EXAMPLES), str(EXAMPLES / "python")]
pytest.register_assert_rewrite("support")


@pytest.fixture
def prepare(tmp_path, capsys):
    from support import Prepare

    return Prepare(tmp_path, capsys)
