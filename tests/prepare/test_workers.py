"""Worker processes change nothing but the time."""

import os
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from berth.preparation import workers
from support import MODEL, chat, lines

EXAMPLES = Path(workers.__file__).parents[3]


@pytest.fixture
def use_workers(monkeypatch):
    def use(number):
        monkeypatch.setattr(workers, "worker_count", lambda: number)
        monkeypatch.setattr(workers, "SERIAL_SECONDS", 0)

    return use


def varied(number):
    """Pairs and chats, of which some are cut, dropped, or left out with a note."""
    pair = {"prompt": f"Q{number}", "chosen": "yes", "rejected": "no" if number % 3 else "yes"}
    return [pair, chat("Hi", "x" * 9 * number), chat("y" * 9 * number, "Ho"), chat("?", " ")]


def test_workers_give_the_rows_and_the_notes_of_one_process(prepare, use_workers):
    records = [record for number in range(30) for record in varied(number)]
    use_workers(1)
    rows, said = prepare(records, "--length", 200, "--show", 9), prepare.said
    assert [row["pair"] for row in rows if "pair" in row] == sorted([*range(20)] * 2)
    assert "more: left out" in said and "chats short and dropped" in said
    use_workers(3)
    assert (prepare(records, "--length", 200, "--show", 9), prepare.said) == (rows, said)


@pytest.mark.parametrize(
    "bad", ['{"messages": 3}', '{"text": }', '{"text": "a", "b": ' + "[" * 700 + "]" * 700 + "}"]
)
def test_the_first_error_of_the_file_is_the_one_that_is_named(bad, prepare, use_workers):
    use_workers(3)
    data = lines([chat("Hi", "Ho")] * 20) + bad + '\n{"messages": 4}\n{"text": ]\n'
    assert "in.jsonl:21: " in prepare.error(data)


def test_workers_do_the_work_and_read_little_ahead(use_workers):
    use_workers(2)
    items = count()
    results = workers.parallel_map(lambda item: (item, os.getpid()), items)
    numbers, processes = zip(*(next(results) for _ in range(50)), strict=True)
    results.close()
    assert numbers == tuple(range(50)) and os.getpid() not in processes[1:]
    assert next(items) <= 55


def test_a_killed_worker_is_an_error(use_workers):
    use_workers(2)
    with pytest.raises(ValueError, match="worker process was killed"):
        list(workers.parallel_map(lambda item: item == 5 and os._exit(1), iter(range(9))))


def test_workers_end_with_a_killed_parent():
    program = (
        "import os; from berth.preparation import workers as w\n"
        "w.worker_count, w.SERIAL_SECONDS = lambda: 3, 0\n"
        "for n in w.parallel_map(abs, iter(range(99))): n == 9 and os.kill(os.getpid(), 9)"
    )
    # A worker that lived on would hold the pipes open.
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=EXAMPLES / "python", capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGKILL


def test_the_command_does_not_import_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch-9.0.dist-info").mkdir()
    (tmp_path / "torch-9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 9.0\n")
    (tmp_path / "in.jsonl").write_text(lines([chat("Hi", "Ho")]))
    command = [sys.executable, EXAMPLES / "prepare.py", MODEL, "in.jsonl", "out.jsonl"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."}, check=True)
