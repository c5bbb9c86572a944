"""The training commands: their cache, their flags, their signals and their logs."""

import re
import shutil
import signal
import struct
import time

import pytest
from conftest import FACTS
from tensorboardX.proto.event_pb2 import Event


def losses(berth, *words):
    berth(*words, "--steps", 2, "--log", "log.jsonl")
    return [line["loss"] for line in berth.read("log.jsonl")]


def test_text_trains_as_its_prepared_rows_do(berth, model, facts):
    berth("prepare", model, facts, "rows.jsonl", "--length", 30)
    expected = losses(berth, "finetune", "--model", model, "--data", "rows.jsonl")
    assert not berth.cache.exists()
    assert losses(berth, "finetune", "--model", model, "--data", facts, "--length", 30) == expected
    flags = ["--model", model, "--data", "rows.jsonl", "--length", 30]
    assert "--length is for text" in berth.error("finetune", *flags)


def test_a_tuned_adapter_teaches_its_base_model(berth, model, facts):
    berth("finetune", "--model", model, "--data", facts, "--steps", 8, "--lr", 1e-2, "--out", "a")
    flags = ["distill", "--model", model, "--data", facts, "--lr", 1e-3, "--dtype", "f32"]
    assert losses(berth, *flags, "--teacher", model)[0] < 1e-6
    first, second = losses(berth, *flags, "--teacher", "a", "--out", "student")
    assert 1e-3 < second < first
    assert "--teacher" in berth.error(*flags)
    assert "./absent is not a folder" in berth.error(*flags, "--teacher", "./absent")


def test_rows_are_made_again_only_if_what_they_depend_on_changes(berth, model):
    model = shutil.copytree(model, berth.folder / "model")

    def tokenizes(*flags):
        berth("evaluate", "--model", model, "--data", "in.csv", *flags)
        assert "in.csv:3: left out" in berth.said
        return "wrote 1 rows" in berth.said

    berth.write("in.csv", "question,answer\nQ,A\nR,\n")
    assert [tokenizes(), tokenizes("--dtype", "bf16"), tokenizes("--length", 99)] == [1, 0, 1]
    berth.write("in.csv", "question,answer\nQ,B\nR,\n")
    assert tokenizes()
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    berth.write("model/chat_template.jinja", template)
    assert tokenizes()


def test_ranks_make_the_rows_once(berth, model, facts):
    flags = ["finetune", "--model", model, "--data", facts, "--steps", 0]
    processes = [berth.start(*flags) for _ in range(3)]
    said = "".join(process.communicate(timeout=240)[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * 3
    assert said.count("wrote 3 rows") == 1


def test_it_trains_under_mpirun_as_it_does_alone(berth, model, facts):
    if not shutil.which("mpirun") or "MPI" not in berth("--version").split("without")[0]:
        pytest.skip("this needs Open MPI")
    flags = ["finetune", "--model", model, "--data", facts]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    berth(*flags, "--steps", 2, "--log", "ranks.jsonl", launcher=mpirun)
    assert berth.said.count("wrote 3 rows") == 1
    together = [line["loss"] for line in berth.read("ranks.jsonl")]
    assert together == pytest.approx(losses(berth, *flags), abs=1e-4)


def test_a_wrong_flag_is_refused_before_any_download(berth, facts):
    flags = ["finetune", "--model", "nobody/nothing", "--data"]
    assert "--stepz" in berth.error(*flags, facts, "--stepz", 3)
    assert "missing.csv does not exist" in berth.error(*flags, "missing.csv")
    assert "is --data" in berth.error(*flags, facts, "--trace", facts)
    assert "nobody/nothing is not a folder" in berth.error(*flags, facts)
    assert "--data takes one file" in berth.error(*flags, facts, "--data", facts)
    assert "give --reward, since" in berth.error("grpo", *flags[1:], facts)
    assert berth.error("chat", "--model", "./typo") == "chat: ./typo is not a folder"
    assert "is a file; name the model's folder" in berth.error("chat", "--model", facts)
    assert not berth.cache.exists()


def test_grpo_without_a_reward_takes_rewarded_completions(berth, model):
    berth.write("in.csv", "Question,Answer,Group,Reward\nQ,A,1,-.5\nQ,B,1,1.5\n")
    berth("grpo", "--model", model, "--data", "in.csv", "--steps", 1, "--log", "log.jsonl")
    assert berth.read("log.jsonl")[0]["reward"] == 0.5


def test_an_adapter_is_planned_as_its_base_and_only_an_adapter_is_merged(berth, model, tuned):
    plans = [berth("plan", "--model", name, "--gpus", "8GiB") for name in (tuned, model)]
    assert plans[0] == plans[1]
    assert "holds no adapter" in berth.error("merge", "--model", model, "--out", "merged")


def test_a_config_file_holds_both_kinds_of_flags(berth, model, facts):
    settings = f"model = '{model}'\ndata = '{facts}'\neval_share = 0.3\nsteps = 3\nshow = 1\n"
    berth.write("job.toml", settings + "log = 'log.jsonl'")
    berth("finetune", "--config", "job.toml", "--steps", 1)
    [line] = berth.read("log.jsonl")
    assert line["eval_loss"] > 0 and berth.said.count("learnt") == 1
    berth.write("job.toml", settings + "stepz = 1")
    assert "line 6: 'stepz' is not a setting" in berth.error("finetune", "--config", "job.toml")


def scalars_in(folder):
    """Reads TFRecord files: a length and its checksum, then an event and its checksum."""
    found = {}
    for file in folder.iterdir():
        data = file.read_bytes()
        while data:
            [size] = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    return found


def test_sigterm_saves_and_the_resumed_run_is_whole_in_tensorboard(berth, model, facts):
    flags = ["finetune", "--model", model, "--data", facts, "--eval", facts, "--out", "out"]
    flags += ["--log", "log.jsonl", "--tensorboard", "board", "--resume"]
    process = berth.start(*flags, "--steps", 10**6)
    log = berth.folder / "log.jsonl"
    while process.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    steps = len(berth.read("log.jsonl")) + 2
    berth(*flags, "--steps", steps)
    lines, scalars = berth.read("log.jsonl"), scalars_in(berth.folder / "board")
    assert [line["step"] for line in lines] == list(range(1, steps + 1))
    for line in lines:
        assert scalars["train/loss", line["step"]] == pytest.approx(line["loss"])
    assert scalars["eval/loss", steps] == pytest.approx(lines[-1]["eval_loss"])


def test_evaluate_shows_what_an_adapter_has_learnt(berth, model, tuned, facts):
    def loss(name):
        return float(
            re.search(r"loss:? ([\d.e-]+)", berth("evaluate", "--model", name, "--data", facts))[1]
        )

    assert loss(tuned) < 0.1 and loss(model) > 4


def test_dpo_takes_pairs_from_a_table(berth, model):
    rows = "".join(f"{question};{answer};No\n" for question, answer in FACTS.items())
    berth.write("pairs.csv", "question;chosen;rejected\n" + rows)
    first, second = losses(berth, "dpo", "--model", model, "--data", "pairs.csv", "--lr", 1e-3)
    assert first == pytest.approx(0.693147, abs=1e-5) and second < 0.68
