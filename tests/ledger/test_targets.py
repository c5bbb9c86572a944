"""Holds the ledger's counts, which are the same on every machine: test_targets.py LEDGER."""

import json
import subprocess
import sys
import unittest

LEDGER = sys.argv.pop(1)


class Targets(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        lines = subprocess.run([LEDGER, "--json"], capture_output=True, text=True, check=True)
        cls.cases = {case["case"]: case for case in map(json.loads, lines.stdout.splitlines())}

    def test_calculated_times(self) -> None:
        for name, most in {"8b": 440, "8b-nf4": 454, "8b-nf4-recomputed": 620, "1b": 87}.items():
            self.assertLessEqual(self.cases[name]["ms"], most, name)
        self.assertLessEqual(self.cases["8b-dropout"]["ms"], 1.07 * self.cases["8b"]["ms"])

    def test_short_sequences_on_older_gpus(self) -> None:
        for name in ("8b-short-dense", "8b-short-blocked"):
            self.assertLessEqual(self.cases[name]["launches"], 6000, name)
            self.assertLessEqual(self.cases[name]["ms"], 1.1 * self.cases["8b-short-ragged"]["ms"])

    def test_peak_memory(self) -> None:
        # Speed may cost at most 2% over a step that keeps each operation's arrays apart.
        unfused = {
            "1b": 10.327,
            "8b": 43.263,
            "8b-nf4": 33.919,
            "8b-dropout": 43.263,
            "8b-short-ragged": 43.289,
            "8b-short-dense": 43.092,
            "8b-short-blocked": 43.046,
        }
        for name, gib in unfused.items():
            self.assertLessEqual(self.cases[name]["peak_gib"], 1.02 * gib, name)
        self.assertLessEqual(self.cases["8b-nf4-recomputed"]["peak_gib"], 9.1)

    def test_no_work_goes_uncounted(self) -> None:
        """Against Llama-3.1-8B's sizes, by hand."""
        tokens, hidden, inner, keys, blocks = 8192, 4096, 14336, 1024, 32
        weights = blocks * hidden * (2 * hidden + 2 * keys + 3 * inner)
        kinds = self.cases["8b-nf4"]["kinds"]
        # The first block's q, k and v need no gradient of their input.
        products = 2 * weights - hidden * (hidden + 2 * keys)
        least = {
            ("base GEMMs", "tflop"): 2 * tokens * products / 1e12,
            ("loss", "tflop"): 4 * (tokens - 4) * hidden * 128256 / 1e12,
            ("dequantizing", "gb"): products * (2 + 0.5 + 4 / 64) / 1e9,
            ("attention", "ms"): blocks * 1.23,
        }
        for (kind, figure), want in least.items():
            self.assertTrue(0.999999 <= kinds[kind][figure] / want <= 1.01, (kind, want))
        for case in self.cases.values():
            self.assertAlmostEqual(case["ms"], sum(kind["ms"] for kind in case["kinds"].values()))

    def test_decoding_times(self) -> None:
        for name, most in {
            "8b-decode": 8.2,
            "8b-decode-long": 8.0,
            "8b-nf4-decode": 2.9,
            "8b-nf4-rollout": 5.0,
            "qwen3.5-9b-decode": 8.2,
        }.items():
            case = self.cases[name]
            self.assertTrue(0 < case["instruction_ms"] < case["ms"] <= most, (name, case["ms"]))
        self.assertLessEqual(self.cases["30b-nf4-decode"]["gb"], 2.8)

    def test_a_token_reads_little_more_than_the_weights_and_the_cache(self) -> None:
        blocks, head = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), 128256 * 4096
        key, nf4 = 32 * 2 * 1024 * 2, 0.5 + 4 / 64
        adapters = 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))
        active = 48 * 2048 * (2 * 4096 + 2 * 512 + 8 * 3 * 768)
        least = {
            "8b-decode": 2 * blocks + 2 * head + 16 * 2001 * key,
            "8b-decode-long": 2 * blocks + 2 * head + 32001 * key,
            "8b-nf4-decode": nf4 * blocks + 2 * head + 2001 * key,
            "8b-nf4-rollout": nf4 * blocks + 2 * (head + adapters) + 16 * 2001 * key,
            "30b-nf4-decode": nf4 * active + 2 * 151936 * 2048 + 2001 * 48 * 2 * 512 * 2,
        }
        for name, want in least.items():
            self.assertTrue(1 <= self.cases[name]["gb"] * 1e9 / want <= 1.15, name)

    def test_launches_with_too_few_blocks_are_flagged(self) -> None:
        for name in ("8b-decode", "8b-decode-long", "8b-nf4-decode", "8b-nf4-rollout"):
            kinds = self.cases[name]["kinds"]
            self.assertEqual(kinds["base GEMMs"]["underfilled"], 0, name)
            self.assertEqual(kinds["attention"]["underfilled"], 0, name)
            # Each of the 65 norms has a block for each sequence.
            self.assertGreaterEqual(kinds["element-wise"]["underfilled"], 65, name)

    def test_only_the_sms_with_a_block_issue_instructions(self) -> None:
        """One sequence's greedy sampler makes two passes over the logits, in eight blocks."""
        listing = subprocess.run([LEDGER, "--loops"], capture_output=True, text=True, check=True)
        loops = json.loads(listing.stdout)
        issued = (loops["sample, argmax"] + loops["sample, softmax"]) * 128256 / 8 / 32
        counted = self.cases["8b-nf4-decode"]["kinds"]["element-wise"]["instruction_ms"]
        self.assertAlmostEqual(counted, 1e3 * issued / (8 * 4 * 1.98e9))

    def test_each_of_8_cards_does_an_eighth_of_the_loss(self) -> None:
        for name in ("head", "head-sm80"):
            whole, split = self.cases[name], self.cases[name + "-split"]
            self.assertAlmostEqual(whole["tflop"], 6 * 8192 * 4096 * 256000 / 1e12)
            self.assertAlmostEqual(split["tflop"], whole["tflop"] / 8)
            self.assertLessEqual(split["ms"], 1.1 * whole["ms"] / 8)
            self.assertEqual(split["host_waits"], 0)
            # Each GPU sends seven others at most seven numbers per token.
            self.assertTrue(0 < split["summary_mb"] <= 8 * 7 * 7 * 4 * 8192 / 1e6)
            self.assertAlmostEqual(split["hidden_mb"], 2 * 7 * 8192 * 4096 * 2 / 1e6)

    def test_the_divergence_is_near_its_gemms_and_holds_no_whole_logits(self) -> None:
        case, logits = self.cases["8b-divergence"], 8192 * 128256
        self.assertAlmostEqual(case["tflop"], 2 * logits * (8192 + 2 * 4096) / 1e12)
        self.assertLessEqual(case["ms"], 1.2 * 1e3 * case["tflop"] / 740)
        operands = 2 * (128256 * (8192 + 4096) + 8192 * (8192 + 2 * 4096))
        self.assertLess(case["peak_gib"] * 2**30 - operands, 2 * logits)
        self.assertEqual(case["host_waits"], 0)

    def test_235b_is_planned_and_issued_on_8_gpus(self) -> None:
        for name, bits in {"235b-nf4": 4.5, "235b-fp8": 8}.items():
            case = self.cases[name]
            self.assertEqual((case["host_waits"], sum(case["blocks"])), (0, 94))
            self.assertTrue(0 < case["padding_share"] <= 0.25)
            self.assertTrue(0.7 < case["busy_share"] <= 32 / 39)
            self.assertGreater(sum(case["peak_gb"]), 94 * 128 * 3 * 4096 * 1536 * bits / 8e9)
            for peak, planned in zip(case["peak_gb"], case["planned_gb"], strict=True):
                self.assertTrue(peak <= planned <= min(80, 1.15 * peak), (name, peak, planned))

    def test_qwen3_5_9b_is_planned_and_never_waits(self) -> None:
        case = self.cases["qwen3.5-9b"]
        self.assertEqual((case["host_waits"], case["blocks"]), (0, [32]))
        (peak,), (planned,) = case["peak_gb"], case["planned_gb"]
        self.assertTrue(2 * 8.9 < peak <= planned <= 1.15 * peak, (peak, planned))

    def test_gemma4_31b_and_gpt_oss_20b_are_planned_and_never_wait(self) -> None:
        for name, blocks, weights, room in [
            ("gemma4-31b", 60, 2 * 30.6, 80),
            ("gemma4-31b-long", 60, 2 * 30.6, 80),
            ("gpt-oss-20b", 24, 19.1 * 4.25 / 8 + 2 * 1.79, 16),
        ]:
            case = self.cases[name]
            self.assertEqual((case["host_waits"], sum(case["blocks"])), (0, blocks))
            self.assertGreater(sum(case["peak_gb"]), weights)
            for peak, planned in zip(case["peak_gb"], case["planned_gb"], strict=True):
                self.assertTrue(peak <= planned <= min(room, 1.15 * peak), (name, peak, planned))

    def test_wide_heads_keep_no_scores_and_take_cudnn_up_to_256(self) -> None:
        short, long = self.cases["gemma4-31b"], self.cases["gemma4-31b-long"]
        # One layer's scores for the long sequence would take 4.3 GB in bf16.
        for with_long, with_short in zip(long["peak_gb"], short["peak_gb"], strict=True):
            self.assertLessEqual(with_long, with_short + 1)
        for case in (short, long):
            self.assertEqual(case["cudnn_backward_calls"], 50 * 8)
        # Frozen sinks still pass a gradient through the log-sum-exp, which takes a second call.
        self.assertEqual(self.cases["gpt-oss-20b"]["cudnn_backward_calls"], 2 * 24 * 4)

    def test_offloading_fits_a_gpu_of_24_gb(self) -> None:
        for name in ("70b-offload", "8b-160k"):
            case = self.cases[name]
            (peak,), (planned,) = case["peak_gb"], case["planned_gb"]
            self.assertLessEqual(case["peak_gib"], 22, name)
            self.assertTrue(peak <= planned <= 1.3 * peak, (name, peak, planned))
            self.assertEqual(case["host_waits"], 0, name)

    def test_the_copies_of_70b_hide_behind_its_work(self) -> None:
        case = self.cases["70b-offload"]
        self.assertLessEqual(
            case["step_seconds"], 1.15 * self.cases["70b-resident"]["step_seconds"]
        )
        # Four micro-batches share a copy, and two blocks stay where the passes turn around.
        block = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) * 4.5 / 8
        copied = 2 * (78 * block + 79 * 8192 * 8192 * 2)
        self.assertAlmostEqual(case["copied_gb"] * 1e9 / copied, 1, places=3)

    def test_sharded_70b_fits_four_gpus_of_24_gb_and_hides_its_gathers(self) -> None:
        case = self.cases["70b-sharded"]
        (peak,), (planned,) = case["peak_gb"], case["planned_gb"]
        self.assertTrue(peak <= planned <= 22 * 2**30 / 1e9, (peak, planned))
        self.assertLessEqual(
            case["step_seconds"], 1.15 * self.cases["70b-resident"]["step_seconds"]
        )
        self.assertEqual(case["host_waits"], 2)  # for the step's loss and norm, at its end

    def test_the_delta_rule_takes_at_most_twice_the_time_of_flashqla(self) -> None:
        case = self.cases["delta"]
        self.assertEqual(case["host_waits"], 0)
        self.assertLessEqual(case["forward_ms"], 2 * 0.28)
        self.assertLessEqual(case["ms"] - case["forward_ms"], 2 * 0.79)
        # The recurrence alone has three products with the state forward, and six backward.
        self.assertGreater(case["tflop"], 2 * 9 * 8192 * 32 * 128 * 128 / 1e12)

    def test_a_split_head_keeps_8_gpus_busy(self) -> None:
        whole, split = self.cases["8b-whole-head"], self.cases["8b-split-head"]
        self.assertEqual((split["host_waits"], split["blocks"]), (0, [4] * 8))
        self.assertTrue(0.9 <= split["busy_share"] <= 128 / 135)
        self.assertLess(split["step_seconds"], whole["step_seconds"])
        for peak, planned in zip(split["peak_gb"], split["planned_gb"], strict=True):
            self.assertTrue(peak <= planned <= 1.15 * peak, (peak, planned))

    def test_full_launch_queues_do_not_stall_a_pipeline(self) -> None:
        self.assertLessEqual(self.cases["235b-nf4"]["step_seconds"], 25)
        self.assertGreaterEqual(self.cases["vl-3b"]["busy_share"], 0.85)
        self.assertGreaterEqual(self.cases["vl-3b-tower"]["busy_share"], 0.8)

    def test_qwen2_5_vl_3b_fits_two_cards_of_15_gb(self) -> None:
        for name in ("vl-3b", "vl-3b-tower"):
            case = self.cases[name]
            self.assertEqual((case["host_waits"], sum(case["blocks"])), (0, 36))
            self.assertGreater(sum(case["peak_gb"]), 3.75 * 4.5 / 8)
            for peak, planned in zip(case["peak_gb"], case["planned_gb"], strict=True):
                self.assertTrue(peak <= planned <= 15, (name, peak, planned))
        # The tower's time counts: its GPU gets under half of the blocks, fewer if it is trained.
        first = [self.cases[name]["blocks"][0] for name in ("vl-3b-tower", "vl-3b")]
        self.assertTrue(first[0] < first[1] < 36 / 2, first)

    def test_an_unknown_case_is_refused_with_the_known_ones(self) -> None:
        result = subprocess.run(
            [LEDGER, "--only", "9b"], capture_output=True, text=True, check=False
        )
        self.assertEqual(result.returncode, 1)
        self.assertIn("no case '9b'", result.stderr)
        self.assertIn("8b-short-dense", result.stderr)


if __name__ == "__main__":
    unittest.main()
