"""Tests bench/compare.py without a GPU or PyTorch. bench/ must be on PYTHONPATH."""

import contextlib
import importlib
import io
import json
import os
import sys
import tempfile
import unittest
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import compare
from cases import CASES, Measurement

OURS = Measurement("GPU, cuDNN 9", 20.0, 2**31, 4.0, loss=6.5)
THEIRS = Measurement("GPU, PyTorch 2", 30.0, 2**30, 50.0, loss=6.6)
COMPARISON = compare.Comparison("resnet50-f16", twinfuse=OURS, torch=THEIRS)


class CompareTest(unittest.TestCase):
    def setUp(self) -> None:
        self.out, self.err = io.StringIO(), io.StringIO()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(contextlib.redirect_stdout(self.out))
        stack.enter_context(contextlib.redirect_stderr(self.err))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def measure(self, output: str, status: int = 0) -> Measurement:
        script = f"import sys; print(sys.argv[1]); sys.exit({status})"
        return compare.measure("it", [sys.executable, "-c", script, output], os.environ)

    def test_table_has_both_sides_and_their_ratios(self) -> None:
        text = compare.table([COMPARISON])
        rows = [line.split() for line in text.splitlines()]
        self.assertIn(["resnet50-f16", "twinfuse", "20.00", "2.00", "4.0"], rows)
        self.assertIn(["torch.compile", "30.00", "1.00", "50.0"], rows)
        self.assertIn(["ratio", "1.50x", "0.50x", "12.50x"], rows)
        self.assertIn(OURS.device, text)
        self.assertIn(THEIRS.device, text)
        self.assertNotIn("skipped", text)

    def test_table_owns_up_to_skipped_steps(self) -> None:
        skipping = replace(COMPARISON, twinfuse=replace(OURS, skipped_steps=3))
        self.assertIn("in 3 of its timed steps", compare.table([skipping]))

    def test_trainer_gets_the_whole_case(self) -> None:
        self.assertEqual(
            " ".join(compare.trainer_command("train", CASES["resnet18-f16"])),
            "train --benchmark --json --model=resnet18 --dtype=f16 --batch=512 --image-size=32 --classes=10",
        )

    def test_measurement_is_the_last_line(self) -> None:
        line = json.dumps({**asdict(OURS), "backend": "auto"})
        self.assertEqual(self.measure(f"chatter\n{line}"), OURS)

    def test_failed_garbled_or_cpu_runs_are_not_compared(self) -> None:
        for output, status, cause in [
            (json.dumps(asdict(OURS)), 3, "exit status 3"),
            ("chatter", 0, "did not print"),
            ("{}", 0, "did not print"),
            (json.dumps({**asdict(OURS), "backend": "reference"}), 0, "on the CPU"),
        ]:
            with self.assertRaisesRegex(compare.RunError, cause):
                self.measure(output, status)

    def test_pytorchs_cudnn_is_used_unless_one_is_chosen(self) -> None:
        library = self.folder / "nvidia/cudnn/lib/libcudnn.so.9"
        with mock.patch.object(sys, "path", [str(self.folder)]):
            self.assertIsNone(compare.torch_cudnn())
            library.parent.mkdir(parents=True)
            library.touch()
            importlib.invalidate_caches()
            self.assertEqual(compare.torch_cudnn(), library)
        chosen = {"TWINFUSE_CUDNN": "mine"}
        self.assertEqual(compare.with_cudnn({}, library), {"TWINFUSE_CUDNN": str(library)})
        self.assertEqual(compare.with_cudnn(chosen, library), chosen)
        self.assertEqual(compare.with_cudnn({}, None), {})

    def test_a_failed_case_keeps_the_earlier_results(self) -> None:
        file = self.folder / "results.json"
        outcomes = [THEIRS, OURS, compare.RunError("It broke.")]
        with mock.patch.object(compare, "measure", side_effect=outcomes):
            status = compare.main(["--trainer", sys.executable, "--json", str(file)])
        self.assertEqual(status, 1)
        self.assertIn("1.50x", self.out.getvalue())
        self.assertIn("resnet50-bf16: It broke.", self.err.getvalue())
        (record,) = json.loads(file.read_text())
        self.assertEqual(record["twinfuse"], asdict(OURS))
        self.assertEqual(record["batch"], 256)
        self.assertEqual(record["ratios"]["ms_per_step"], 1.5)

    def test_bad_arguments_exit_with_2(self) -> None:
        for arguments in [
            ["--trainer", str(self.folder / "absent")],
            ["--trainer", sys.executable, "--case", "vgg"],
            ["--trainer", sys.executable, "--json", str(self.folder / "absent/out")],
        ]:
            with self.assertRaises(SystemExit) as raised:
                compare.main(arguments)
            self.assertEqual(raised.exception.code, 2)
            self.assertIn(arguments[-1], self.err.getvalue())


if __name__ == "__main__":
    unittest.main()
