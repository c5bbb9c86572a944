"""Reward functions in TRL's form."""

import json
import statistics

import pytest

REWARDS = """
import json
print("this must not disturb the protocol")
calls = []

def length(prompts, completions, completion_ids, answer, level, trainer_state, log_metric, **more):
    calls.append(trainer_state.global_step)
    log_metric("calls", len(calls))
    with open("seen.jsonl", "a") as file:
        seen = dict(prompts=prompts, completions=completions, answer=answer, level=level)
        print(json.dumps(seen | {"ids": completion_ids, "step": calls[-1]}), file=file)
    return [sum(ids) % 7 for ids in completion_ids]

async def hard_only(level, **more):
    return [1.0 if each == "hard" else None for each in level]

def constant(completions, **more):
    return [1] * len(completions)

def short(completions, **more):
    return [1]

def broken(completions, **more):
    return completions[0]["content"]
"""
PROMPTS = [{"question": "Tern?", "answer": "7", "level": "hard"}, {"question": "Hi", "answer": "8"}]


@pytest.fixture
def flags(berth, model):
    berth.write("rewards.py", REWARDS)
    job = ["--model", model, "--data", berth.write("in.jsonl", PROMPTS), "--log", "log.jsonl"]
    return ["grpo", *job, "--samples", 3, "--batch", 2, "--no-shuffle"]


def test_functions_get_trl_s_arguments_and_their_weighted_sum_is_the_reward(berth, flags):
    rewards = ["--reward", "rewards.py:length", "--reward", "rewards.py:hard_only"]
    printed = berth(*flags, *rewards, "--reward-weights", "0.5,3", "--steps", 2, "--new-tokens", 4)
    seen, log = berth.read("seen.jsonl"), berth.read("log.jsonl")
    assert [call["step"] for call in seen] == [0, 1] and len(log) == 2
    for call, line in zip(seen, log, strict=True):
        asked = [[{"role": "user", "content": each["question"]}] for each in PROMPTS]
        assert call["prompts"] == [asked[0]] * 3 + [asked[1]] * 3
        assert (call["answer"], call["level"]) == ([*"777888"], ["hard"] * 3 + [None] * 3)
        assert all(message["role"] == "assistant" for [message] in call["completions"])
        own = [sum(ids) % 7 for ids in call["ids"]]
        sums = [0.5 * score + 3 * (index < 3) for index, score in enumerate(own)]
        spread = statistics.mean(map(statistics.stdev, (sums[:3], sums[3:])))
        assert line["reward"] == pytest.approx(statistics.mean(sums))
        assert line["reward_std"] == pytest.approx(spread)
        assert line["rewards/length"] == pytest.approx(statistics.mean(own))
        assert (line["calls"], line["cut_share"]) == (line["step"], 1)
    assert f"sample: {seen[0]['completions'][0][0]['content']!r}" in printed
    assert "equal rewards" not in printed


def test_a_function_adds_to_a_built_in_reward_and_equal_rewards_are_reported(berth, flags, tuned):
    berth.write("in.jsonl", [{"question": "Osprey?", "answer": "Dock 12"}] * 2)
    flags += ["--model", tuned, "--temperature", 0.05, "--steps", 1, "--out", "out"]
    printed = berth(*flags, "--reward", "exact", "rewards.py:constant")
    [line] = berth.read("log.jsonl")
    assert (line["reward"], line["equal_reward_share"], line["cut_share"]) == (2, 1, 0)
    assert "sample: 'Dock 12'" in printed and "equal rewards" in printed
    with (berth.folder / "out/training_state.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert "of 512 new tokens" in json.dumps(header["__metadata__"])


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("rewards.py", "is not FILE.py:FUNCTION"),
        ("absent.py:f", "absent.py does not exist"),
        ("rewards.py:absent", "rewards.py has no function absent"),
        ("rewards.py:short", "rewards.py:short returned 1 rewards for 6 completions"),
        ("rewards.py:broken", "TypeError: list indices"),
    ],
)
def test_a_bad_reward_is_named(reward, cause, berth, flags):
    assert cause in berth.error(*flags, "--reward", reward, "--new-tokens", 2)
