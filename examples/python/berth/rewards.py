"""Loads reward functions, and calls them as TRL's GRPOTrainer does."""

import asyncio
import importlib.util
import inspect
import math
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .preparation.report import excerpt, refuse

# The program computes these. "command" stands for --reward-command.
PROGRAM_REWARDS = ("exact", "overlap", "command")

Scores = list[float | None]


def file_of(reward: str) -> Path | None:
    source = reward.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def check_rewards(rewards: list[str], weights: list[float]) -> None:
    """Refuses what it can without importing anything."""
    if len(weights) != len(rewards) or not all(map(math.isfinite, weights)):
        refuse(f"--reward-weights needs a finite number for each of the {len(rewards)} rewards")
    if sum(reward in PROGRAM_REWARDS for reward in rewards) > 1:
        refuse("give only one of --reward exact, --reward overlap and --reward-command")
    for reward in rewards:
        if reward not in PROGRAM_REWARDS and not all(reward.rpartition(":")):
            refuse(f"--reward {reward} is not FILE.py:FUNCTION, MODULE:FUNCTION, exact or overlap")
        if (file := file_of(reward)) and not file.is_file():
            refuse(f"--reward: {file} does not exist")


@cache
def module_in(file: Path) -> ModuleType:
    """As for a script, the file's neighbours can be imported."""
    sys.path.insert(0, str(file.parent))
    name = file.stem if file.stem not in sys.modules else f"{file.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load(reward: str) -> Callable[..., Any]:
    source, _, name = reward.rpartition(":")
    file = file_of(reward)
    module = module_in(file.resolve()) if file else pkgutil.resolve_name(source)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        refuse(f"--reward: {source} has no function {name}")
    return function


def scores_of(name: str, result: Any, count: int) -> Scores:
    """None and NaN both mean that the function does not judge a completion."""
    try:
        scores = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        refuse(f"{name} returned {excerpt(result)}, not a list of numbers and None")
    if len(scores) != count:
        refuse(f"{name} returned {len(scores)} rewards for {count} completions")
    if any(score is not None and math.isinf(score) for score in scores):
        refuse(f"{name} returned an infinite reward")
    return [None if score is None or math.isnan(score) else score for score in scores]


def call_all(
    functions: dict[str, Callable[..., Any]],
    arguments: dict[str, Any],
    loop: asyncio.AbstractEventLoop,
) -> dict[str, Scores]:
    """Coroutine functions run concurrently, on one event loop for the whole run."""
    results = {name: function(**arguments) for name, function in functions.items()}
    pending = {name: result for name, result in results.items() if inspect.isawaitable(result)}

    async def gather() -> list[Any]:
        return await asyncio.gather(*pending.values())

    results |= zip(pending, loop.run_until_complete(gather()), strict=True)
    count = len(arguments["completions"])
    return {name: scores_of(name, result, count) for name, result in results.items()}


def weighted_sums(scores: list[Scores], weights: list[float]) -> Scores:
    """A completion that no function judges has no reward."""
    sums: Scores = []
    for own in zip(*scores, strict=True):
        terms = [w * score for w, score in zip(weights, own, strict=True) if score is not None]
        sums.append(sum(terms) if terms else None)
    return sums
