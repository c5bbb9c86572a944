"""The Markdown report. Its data is in a JSON file beside it, to which each run adds its stages."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from machine import ROOT
from results import FAILED, PASSED, SKIPPED, Result

FIRST_LINES, LAST_LINES, LONGEST_LINE = 100, 60, 400
SIMULATED = (
    "**Simulated: no GPU took part.** This is a dry run of the command on the CUDA simulator."
    " It says nothing about a GPU, and gives no measured time."
)
TIMING = re.compile(r"\bms\b|tokens/s|as fast")


@dataclass
class Record:
    """One run of a stage."""

    started: str
    facts: dict[str, str]
    results: list[Result]


def printable(text: str) -> str:
    """Without terminal codes, or the paths that would name the user."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]", "", text)
    for folder, short in ((ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{short}/")
    return text


def inline(text: str) -> str:
    """As plain text on one line, also in a table's cell."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(printable(text).split()))


def fenced(text: str) -> list[str]:
    fence = "`" * max([3] + [len(run) + 1 for run in re.findall("`+", text)])
    return [fence + "text", text, fence]


def shortened(output: str) -> str:
    lines = [line[:LONGEST_LINE] for line in printable(output).strip("\n").split("\n")]
    if (extra := len(lines) - FIRST_LINES - LAST_LINES) > 0:
        lines[FIRST_LINES:-LAST_LINES] = [f"[{extra} lines are left out]"]
    return "\n".join(lines)


def table(head: list[str], rows: list[list[str]]) -> list[str]:
    lines = ["| " + " | ".join(row) + " |" for row in [head, *rows]]
    return [lines[0], "|" + "---|" * len(head), *lines[1:], ""]


def tally(results: list[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    parts = [f"{counts[each]} {each}" for each in (FAILED, PASSED, SKIPPED) if counts[each]]
    if partial := sum(len(result.left_out) for result in results):
        parts.append(f"{partial} left out within a check")
    return ", ".join(parts) or "nothing ran"


class Report:
    def __init__(self, path: Path, stages: list[str], simulated: bool) -> None:
        self.path, self.stages, self.simulated = path, stages, simulated
        self.data = path.with_name(path.name + ".json")
        self.records: dict[str, Record] = {}
        if not self.data.exists():
            return
        try:
            stored = json.loads(self.data.read_text())
            if stored["simulated"] != simulated:
                raise SystemExit(f"berth: {path} cannot hold both real and simulated results")
            for name, each in stored["stages"].items():
                results = [Result(**result) for result in each["results"]]
                self.records[name] = Record(each["started"], each["facts"], results)
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"berth: {self.data} is damaged; delete it to start anew") from error

    def save(self, stage: str, record: Record) -> None:
        """Replaces the earlier results of that stage."""
        for result in record.results:
            result.output = shortened(result.output)
            if self.simulated:
                lines = result.output.split("\n")
                result.output = "\n".join(line for line in lines if not TIMING.search(line))
        self.records[stage] = record
        stages = {name: asdict(each) for name, each in self.records.items()}
        data = json.dumps({"simulated": self.simulated, "stages": stages}, indent=1)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        for path, text in ((self.data, data), (self.path, self.markdown(record.facts))):
            draft = path.with_name(path.name + ".new")  # a run that is killed leaves a whole file
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)

    def markdown(self, facts: dict[str, str]) -> str:
        title = (
            ["# berth on the simulator", "", SIMULATED] if self.simulated else ["# berth on a GPU"]
        )
        every = [result for record in self.records.values() for result in record.results]
        lines = [
            *title,
            "",
            f"{len(self.records)} of {len(self.stages)} stages: {tally(every)}.",
            "",
        ]
        lines += table(["machine", ""], [[name, inline(text)] for name, text in facts.items()])
        overview = [
            [name, tally(record.results), record.started] if record else [name, "not run", ""]
            for name, record in ((name, self.records.get(name)) for name in self.stages)
        ]
        lines += table(["stage", "checks", "started"], overview)
        for name in self.stages:
            if name in self.records:
                lines += [f"## {name}", "", *self.section(self.records[name], facts)]
        return "\n".join(lines)

    def section(self, record: Record, facts: dict[str, str]) -> list[str]:
        lines = []
        if others := [
            f"{key}: {old}" for key, old in record.facts.items() if facts.get(key) != old
        ]:
            lines += [f"**This stage ran earlier, with** {inline('; '.join(others))}.", ""]
        rows = []
        for result in record.results:
            verdict = f"**{FAILED}**" if result.verdict == FAILED else result.verdict
            seconds = f"{result.seconds:.0f}" if result.command and not self.simulated else ""
            rows.append([inline(result.name), verdict, seconds, inline(result.note)])
            rows += [["a part of it", SKIPPED, "", inline(part)] for part in result.left_out]
        lines += table(["check", "result", "seconds", "note"], rows)
        for result in record.results:
            if result.output:
                shown = f"$ {printable(result.command)}\n{result.output}"
                lines += [f"### {inline(result.name)}", "", *fenced(shown), ""]
        return lines
