"""What a check has shown, and how that is read from a program's output."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from process import Outcome

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
SKIP_CODE = 77  # the exit code of what could not run


@dataclass
class Result:
    name: str
    verdict: str
    note: str = ""
    command: str = ""
    output: str = ""
    seconds: float = 0
    # Parts of a check that did not run, each with its reason.
    left_out: list[str] = field(default_factory=list)


Verdict = tuple[str, str]  # one of the three above, and a note
Judge = Callable[[Outcome], Verdict]

# The lines in which a test or a peer script reports a part that it skipped.
LEFT_OUT = re.compile(r"MESSAGE: skipped: (.+)|^  (\S.*? (?:not run|failed): .+)", re.MULTILINE)


def left_out(output: str) -> list[str]:
    found = (" ".join((test or peer).split()) for test, peer in LEFT_OUT.findall(output))
    return list(dict.fromkeys(found))


def by_status(outcome: Outcome) -> Verdict:
    if outcome.status is None:
        return FAILED, f"stopped at its limit, after {outcome.seconds:.0f} s"
    if outcome.status < 0:
        return FAILED, f"killed by signal {-outcome.status}"
    return (PASSED, "") if outcome.status == 0 else (FAILED, f"exit code {outcome.status}")


def why_skipped(outcome: Outcome) -> Verdict:
    reasons = re.findall(r"^(?:\d+: )?skipped: (.+)", outcome.output, re.MULTILINE)
    return SKIPPED, reasons[-1] if reasons else "its output says why"


def by_doctest(outcome: Outcome) -> Verdict:
    if outcome.status == SKIP_CODE:
        return why_skipped(outcome)
    counts = re.search(r"test cases: +(\d+) \| +(\d+) passed", outcome.output)
    if counts is None or counts[1] == "0":
        return FAILED, by_status(outcome)[1] or "no test ran"
    verdict, why = by_status(outcome)
    return verdict, f"{counts[2]} of {counts[1]} tests" + (f"; {why}" if why else "")


def by_ctest(outcome: Outcome) -> Verdict:
    """For one test, run with --verbose."""
    if outcome.status == 0 and "***Skipped" in outcome.output:
        return why_skipped(outcome)
    return by_status(outcome)


def by_pytest(outcome: Outcome) -> Verdict:
    verdict, why = by_status(outcome)
    passed = re.search(r"\b(\d+) passed", outcome.output)
    if passed is None:
        return FAILED, why or "no test ran; does PyTorch see the GPU?"
    return verdict, f"{passed[1]} tests passed" + (f"; {why}" if why else "")


def by_sanitizer(outcome: Outcome) -> Verdict:
    if re.search(r"^=+ .*Device not supported", outcome.output, re.MULTILINE):
        return SKIPPED, "compute-sanitizer does not support this device"
    summary = re.search(r"^=+ \w+ SUMMARY: ((\d+) .*)", outcome.output, re.MULTILINE)
    verdict, note = by_doctest(outcome)
    if summary is None:
        return FAILED, f"{note}; compute-sanitizer gave no summary"
    return verdict if summary[2] == "0" else FAILED, f"{note}; {summary[1]}"


def by_peers(outcome: Outcome) -> Verdict:
    """A peer script exits with 77 if berth ran, but no peer did."""
    return (SKIPPED, "no peer ran") if outcome.status == SKIP_CODE else by_status(outcome)
