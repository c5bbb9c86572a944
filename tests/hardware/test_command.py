"""`tests/run --hardware` as a user runs it, with mocks of the GPU and the programs."""

import shutil
import tempfile
import time
import unittest
from pathlib import Path

import fakes
from mock_checkout import MockCheckout

# The sleeper has a session of its own, as a launcher's ranks do, and ignores SIGTERM.
HANG = """
    if [[ $* == *tests/io/* ]]; then
      trap '' TERM; setsid bash -c 'echo $$ >"$0"; exec sleep 100' "$0.pid" & wait
    fi"""


def is_running(process: str) -> bool:
    try:
        return Path("/proc", process, "stat").read_text().split()[2] != "Z"
    except OSError:
        return False


class Command(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, folder)
        self.machine = MockCheckout(folder)

    def run_expecting(self, code: int, *arguments: str, mischief: str = "") -> str:
        status, said = self.machine.run(*arguments, mischief=mischief)
        self.assertEqual(status, code, said)
        return said

    def check_report(self, *patterns: str) -> str:
        text = self.machine.report.read_text()
        for pattern in patterns:
            self.assertRegex(text, pattern)
        return text

    def check_sleeper_is_gone(self) -> None:
        sleeper = (self.machine.root / "programs/tests.pid").read_text().strip()
        for _ in range(100):
            time.sleep(0.05 * is_running(sleeper))
        self.assertFalse(is_running(sleeper))

    def test_a_whole_run_describes_the_machine_and_every_stage(self) -> None:
        self.run_expecting(0)
        text = self.check_report(
            r"23 of 23 stages",
            r"\| GPU \| Fake \\\| GPU \(compute capability 9.0, 80 GiB\) \|",
            r"\| driver \| 580.1 \|\n\| CUDA \| 13.0.88 \|\n\| built for \| 90a-real \|",
            r"\| cuDNN \| 9.14.0 \|\n\| cuDNN's front end \| not found \|\n\| NCCL \| 2.28.0 \|",
            r"\| compiler \| fake-c\+\+ 13.3 \|",
            r"\| commit \| unknown; digest",
            r"\| cuDNN's attention \| skipped \|.*front end was not found",
            r"\| gpu: loss \| passed \|.*\| 3 of 3 tests",
            r"\| gpu.large \| passed",
            r"\| programs.gpu \| passed",
            r"\| ranks.gpu \| passed",
            r"\| racecheck: ops \| passed \|.*0 errors",
            r"\| trained, 8 x 16, beside its peers \| skipped \|.*has no PyTorch",
            r"\| Llama 8b-nf4 \| passed \|.*650.0 ms measured, 6.50 x .* 100.0 ms for an H100",
            r"\| berth.torch \| skipped \|.*has no PyTorch",
            r"\| experts \| passed",
            r"\| operations \| passed",
            r"\| decoding kernels \| passed",
            r"berth 1.234 ms",
        )
        self.assertRegex(text, r"\| gpu: offloading \| passed[^#]*\| offload.gpu \| passed")
        self.assertNotRegex(text, r"failed|\| loss \||\| ranks \| passed|Simulated")
        self.assertNotIn(str(self.machine.root), text)

    def test_without_a_gpu_it_says_so_and_builds_nothing(self) -> None:
        fakes.nvidia_smi(self.machine.tools)
        self.assertIn("no GPU", self.run_expecting(1))
        self.assertFalse((self.machine.root / "build").exists())

    def test_a_gpu_that_cuda_cannot_use_is_a_failure(self) -> None:
        self.run_expecting(1, "suite", mischief="[[ $name != tests ]] || exit 77")
        self.check_report(r"\*\*failed\*\* \|.*CUDA finds no GPU")

    def test_it_goes_on_after_failures_and_their_output_stays_text(self) -> None:
        mischief = """case $* in
            *tests/io/*) printf '````\\n# no heading | \\e[31mred\\377\\n'; exit 3;;
            *tests/loss/*) kill -SEGV $$;;
            *tests/ops/*) echo 'test cases: 0 | 0 passed'; exit;;
            esac"""
        self.run_expecting(1, "suite", "ranks", mischief=mischief)
        self.check_report(
            r"\| gpu: io \| \*\*failed\*\* \|.*exit code 3",
            r"\| gpu: loss \| \*\*failed\*\* \|.*killed by signal 11",
            r"\| gpu: ops \| \*\*failed\*\* \|.*no test ran",
            r"\| ranks.gpu \| passed",
            r"\n`````text\n\$ .*\n````\n# no heading \| red.\n`````\n",
        )

    def test_a_program_that_does_not_build_is_not_run_but_the_others_are(self) -> None:
        mischief = "[[ $1 != benchmark_dequantize ]] || { echo 'error: no'; exit 1; }"
        self.run_expecting(1, "weights", mischief=mischief)
        self.check_report(r"error: no", r"\| dequantizing \| skipped", r"\| loading \| passed")

    def test_a_check_that_hangs_is_stopped_and_leaves_time_for_the_others(self) -> None:
        self.run_expecting(1, "suite", "--limit", "16", mischief=HANG)
        self.check_report(r"gpu: io \| \*\*failed.*stopped at its limit", r"gpu: ops \| passed")
        self.check_sleeper_is_gone()

    def test_an_interrupted_run_leaves_a_true_report_and_no_process(self) -> None:
        with self.machine.start("build", "suite", mischief=HANG) as process:
            while not (self.machine.root / "programs/tests.pid").exists():
                self.assertIsNone(process.poll())
                time.sleep(0.05)
            self.assertIn("another run", self.run_expecting(1, "ranks"))
            process.terminate()
            process.communicate()
        self.assertEqual(process.returncode, 1)
        self.check_report(r"\| build \| 1 passed", r"gpu: ops \| \*\*failed.*interrupted")
        self.check_sleeper_is_gone()

    def test_what_is_skipped_is_never_passed(self) -> None:
        (self.machine.tools / "compute-sanitizer").unlink()
        mischief = "case $* in *ranks.gpu | */io/*) echo 'skipped: no | NCCL'; exit 77;; esac"
        self.run_expecting(77, "sanitizer.memcheck", "ranks", mischief=mischief)
        self.run_expecting(0, "suite", mischief=mischief)
        self.check_report(
            r"\| gpu: io \| skipped",
            r"\| memcheck \| skipped \|.*compute-sanitizer is neither",
            r"\| ranks.gpu \| skipped \| \d+ \| no \\\| NCCL \|",
        )

    def test_the_sanitizer_passes_only_with_a_clean_summary(self) -> None:
        mischief = """[[ $name != compute-sanitizer ]] || case $* in
            *tests/io/*) echo '========= Error: Device not supported.'; exit 1;;
            *tests/loss/*) printf 'test cases: 1 | 1 passed\\n=== ERROR SUMMARY: 2 errors'; exit;;
            *) echo 'test cases: 1 | 1 passed'; exit;;
            esac"""
        self.run_expecting(1, "sanitizer.memcheck", mischief=mischief)
        self.check_report(
            r"memcheck: io \| skipped .*does not support",
            r"memcheck: loss \| \*\*failed.*2 errors",
            r"memcheck: ops \| \*\*failed.*no summary",
        )

    def test_parts_that_a_test_or_a_peer_script_leaves_out_are_listed(self) -> None:
        package = self.machine.root / "packages/torch-2.11.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text("Name: torch\nVersion: 2.11\n")
        (self.machine.root / "benchmarks").mkdir()
        for script, code in [
            ("loss_peers.py", "print('  Liger      not run: it is not installed')"),
            ("dequantize_peers.py", "print('  bnb failed: a fault'); raise SystemExit(77)"),
        ]:
            (self.machine.root / "benchmarks" / script).write_text(code)
        mischief = "[[ $* != *tests/loss/* ]] || echo 'a.cpp:1: MESSAGE: skipped: too large'"
        self.run_expecting(0, "suite", "losses.given", "weights", mischief=mischief)
        self.check_report(
            r"\| peers \| torch 2.11, transformers not found",
            r"gpu: loss \| passed.*\n\| a part of it \| skipped \|  \| too large",
            r"peers \| passed.*\n\| a part of it \| skipped \|  \| Liger not run: it is not",
            r"dequantizing, beside its peers \| skipped.*\n.*bnb failed: a fault",
        )

    def test_a_step_that_does_not_fit_the_gpu_is_skipped(self) -> None:
        fakes.nvidia_smi(self.machine.tools, "8.9", mib=24564)
        self.run_expecting(0, "step.1b", "step.8b")
        self.check_report(r"Llama 1b \| passed", r"Llama 8b \| skipped.*needs 44.0 GiB of 24.0")

    def test_stages_run_alone_add_to_one_report(self) -> None:
        self.run_expecting(1, "weights", mischief="[[ $name != load ]] || exit 1")
        fakes.nvidia_smi(self.machine.tools, "12.0")
        self.run_expecting(0, "ranks")
        self.check_report(
            r"\| ranks \| 1 passed",
            r"\| weights \| 1 failed",
            r"\| suite \| not run",
            r"## weights\n\n\*\*This stage ran earlier, with\*\* GPU: .*9.0.*built for: 90a-real",
        )
        self.run_expecting(0, "weights")
        self.assertNotRegex(self.check_report(r"\| ranks \| 1 passed"), "failed|ran earlier")

    def test_a_dry_run_is_marked_and_gives_no_time(self) -> None:
        fakes.nvidia_smi(self.machine.tools)
        self.machine.report = self.machine.report.with_name("simulated.md")
        self.run_expecting(0, "--simulated", "sanitizer.memcheck", "weights", "step.1b")
        text = self.check_report(
            r"Simulated: no GPU took part",
            r"memcheck: loss \| skipped",
            r"Llama 1b \| passed \|  \| not timed; the ledger calculates",
        )
        self.assertNotRegex(text, r"1\.234|250\.0|tokens/s")
        fakes.nvidia_smi(self.machine.tools, "9.0")
        said = self.run_expecting(1, "ranks", "--report", str(self.machine.report))
        self.assertIn("both real and simulated", said)

    def test_a_build_that_cannot_be_configured_is_reported(self) -> None:
        (self.machine.root / "CMakeLists.txt").write_text('message(FATAL_ERROR "no doctest")')
        self.assertIn("no doctest", self.run_expecting(1))
        self.check_report(r"configuring \| \*\*failed", "no doctest")

    def test_bad_arguments_are_named(self) -> None:
        self.assertIn("no stage 'sweet'", self.run_expecting(2, "sweet"))
        self.assertIn("--limit is a positive", self.run_expecting(2, "--limit", "nan"))


if __name__ == "__main__":
    unittest.main()
