"""Runs a command until it ends or its time is up, and leaves none of its processes behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

GRACE_SECONDS = 2  # between SIGTERM, on which doctest names the test that hung, and SIGKILL


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it was stopped; below 0 for a signal
    output: str
    seconds: float


def family_of(leader: int) -> set[int]:
    """The session of `leader`, and its descendants: launchers start sessions of their own."""
    parents, family = {}, set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):  # it has just ended
            _, parent, _, session, *_ = stat.read_bytes().rpartition(b")")[2].split()
            parents[int(stat.parent.name)] = int(parent)
            if int(session) == leader:
                family.add(int(stat.parent.name))
    while children := {each for each, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def send(processes: set[int], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


def stop(process: subprocess.Popen[bytes]) -> None:
    if not (family := family_of(process.pid)):
        return
    send(family, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    send(family | family_of(process.pid), signal.SIGKILL)
    # A process that is stuck in the driver outlives even that.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


def run(command: list[str], limit: float, variables: dict[str, str] | None = None) -> Outcome:
    start = time.monotonic()
    # A file, since reading a pipe would wait for every process that has inherited it.
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (variables or {}),
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(127, f"{command[0]}: {error.strerror}", 0)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            stop(process)
        log.seek(0)
        return Outcome(status, log.read().decode(errors="replace"), time.monotonic() - start)


def answer(*command: str) -> str:
    """What a quick command prints, or nothing if it fails."""
    outcome = run(list(command), 20)
    return outcome.output.strip() if outcome.status == 0 else ""
