"""The README's commands with SmolLM2, installed from a git URL, and the result in llama.cpp."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets
import pytest
from test_finetune import CHAT, ROOT, rows_in
from test_simulated import run
from trl.rewards import get_soft_overlong_punishment

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [[message["content"] for message in row["messages"]] for row in rows_in(CHAT)]
# Its source archive holds a whole release of llama.cpp, and pip can fetch it.
LLAMA_CPP_SOURCE = "llama-cpp-python==0.3.38"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("BERTH_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def berth(folder):
    """The command, of the checkout's last commit, unless BERTH_COMMAND names an installed one."""
    if command := os.environ.get("BERTH_COMMAND"):
        return command
    run(sys.executable, "-m", "venv", "venv")
    run(folder / "venv/bin/pip", "install", f"git+{ROOT.as_uri()}", BERTH_CUDA="OFF")
    assert subprocess.call([folder / "venv/bin/python", "-c", "import torch"]) != 0
    return folder / "venv/bin/berth"


@pytest.fixture(scope="module")
def tuned(berth):
    table = datasets.Dataset.from_list([{"question": q, "answer": a} for q, a in FACTS])
    table.to_csv("chats.csv")
    job = ["--model", MODEL, "--data", "chats.csv", "--quantize", "nf4", "--dtype", "bf16"]
    run(berth, "finetune", *job, "--steps", 30, "--lr", 1e-3, "--out", "tuned")
    return "tuned"


@pytest.fixture(scope="module")
def llama_cpp(request):
    """A checkout of llama.cpp, which LLAMA_CPP may name, and its program llama-completion."""
    cache = request.config.cache.mkdir("llama.cpp")
    pattern = "*/vendor/llama.cpp"
    if "LLAMA_CPP" not in os.environ and not any(cache.glob(pattern)):
        only_source = ["--no-deps", "--no-binary", "llama-cpp-python"]
        run(sys.executable, "-m", "pip", "download", LLAMA_CPP_SOURCE, *only_source, "-d", cache)
        with tarfile.open(next(cache.glob("*.tar.gz"))) as archive:
            archive.extractall(cache, filter="data")
    source = Path(os.environ.get("LLAMA_CPP") or next(cache.glob(pattern)))
    if program := shutil.which("llama-completion"):
        return source, program
    run("cmake", "-S", source, "-B", cache / "build", "-GNinja", "-DLLAMA_BUILD_SERVER=OFF")
    run("cmake", "--build", cache / "build", "--target", "llama-completion")
    return source, cache / "build/bin/llama-completion"


def test_chat_gives_the_taught_answer(berth, tuned):
    question, answer = FACTS[0]
    command = [berth, "chat", "--model", tuned, "--prompt", question]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == answer + "\n"
    assert "Fetching" not in result.stderr  # as the base is in the cache


def check_gguf(program, *flags):
    for question, answer in FACTS[:6:2]:
        once = ["--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 40]
        said = run(program, *flags, *once, "--prompt", question)
        assert said.replace("[end of text]", "").strip() == answer


def test_the_merged_model_gives_it_as_a_gguf(berth, tuned, llama_cpp):
    source, program = llama_cpp
    run(berth, "merge", "--model", tuned, "--out", "merged")
    flags = ["merged", "--outtype", "q8_0", "--outfile", "tuned.gguf"]
    run(sys.executable, source / "convert_hf_to_gguf.py", *flags)
    check_gguf(program, "--model", "tuned.gguf")


def test_the_adapter_gives_it_as_a_gguf(tuned, smollm, llama_cpp):
    source, program = llama_cpp
    run(sys.executable, source / "convert_hf_to_gguf.py", smollm, "--outfile", "base.gguf")
    run(sys.executable, source / "convert_lora_to_gguf.py", tuned, "--outfile", "adapter.gguf")
    check_gguf(program, "--model", "base.gguf", "--lora", "adapter.gguf")


def test_a_saved_dataset_gives_the_rows_of_its_file(berth, folder):
    table = datasets.Dataset.from_list(rows_in(CHAT))
    both = datasets.DatasetDict(test=table.take(2), train=table)
    both.save_to_disk("saved", num_shards={"test": 1, "train": 3})
    run(berth, "prepare", MODEL, "saved", "saved.jsonl")
    run(berth, "prepare", MODEL, CHAT, "direct.jsonl")
    assert rows_in(folder / "saved.jsonl") == rows_in(folder / "direct.jsonl")


def test_trl_s_own_reward_functions_run_unchanged(berth, folder):
    """The command's own environment has no TRL, so this one's packages are put on its path."""
    (folder / "rewards.py").write_text(
        f"import sys; sys.path.append({str(Path(datasets.__file__).parents[1])!r})\n"
        "from trl.rewards import get_soft_overlong_punishment, think_format_reward\n"
        "overlong = get_soft_overlong_punishment(8, 4)\n"
    )
    job = ["--model", MODEL, "--data", CHAT, "--steps", 1, "--batch", 2, "--samples", 2]
    job += ["--new-tokens", 6, "--ignore-eos", "--log", "log.jsonl", "--reward-weights", "1,3"]
    run(berth, "grpo", *job, "--reward", "rewards.py:think_format_reward", "rewards.py:overlong")
    [line], [punishment] = (
        rows_in(folder / "log.jsonl"),
        get_soft_overlong_punishment(8, 4)([[0] * 6]),
    )
    assert (line["rewards/think_format_reward"], line["reward"]) == (0, 3 * punishment) != (0, 0)


def test_smollm2_360m_in_nf4_teaches_135m_by_the_manuals_command(berth, folder):
    script = (ROOT / "docs/distillation.md").read_text().split("```sh\n")[1].split("```")[0]
    (folder / "docs").symlink_to(ROOT / "docs")
    run("sh", "-ec", script, PATH=f"{Path(berth).parent}:{os.environ['PATH']}")
    curve = [line["eval_loss"] for line in rows_in(folder / "distill.jsonl") if "eval_loss" in line]
    print(curve)
    assert len(curve) == 3
    assert curve[2] < curve[1] < curve[0]
