"""Tests layers.py and the cases of twinfuse-bench without a GPU or PyTorch.

$TWINFUSE_BENCH names the program.
"""

import collections
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import layers

PROGRAM = os.environ["TWINFUSE_BENCH"]


def line(case: str, **figures: float) -> str:
    return json.dumps({"case": case, "device": "a GPU", "figures": figures})


def listed(*flags: str) -> list[str]:
    return subprocess.check_output([PROGRAM, "--list", *flags], text=True).splitlines()


class LayersTest(unittest.TestCase):
    def setUp(self) -> None:
        self.out, self.err = io.StringIO(), io.StringIO()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(contextlib.redirect_stdout(self.out))
        stack.enter_context(contextlib.redirect_stderr(self.err))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def drive(self, ours: list[str], theirs: list[str], *flags: str) -> int:
        """Runs layers.py on the real list of cases, with two sides that print the given lines."""
        program = self.folder / "program"
        program.write_text(
            '#!/bin/sh\ncase "$*" in *--list) exec "$TWINFUSE_BENCH" "$@";; esac\ncat "$0.out"\n'
        )
        program.chmod(0o700)
        (self.folder / "program.out").write_text("\n".join(ours))
        torch = ["sh", "-c", 'cat >>"$0"; printf "%s\\n" "$@"', str(self.folder / "given"), *theirs]
        with mock.patch.object(layers, "TORCH_COMMAND", torch):
            return layers.main(["--program", str(program), *flags])

    def test_200_sizes_come_ten_times_each_and_shuffled(self) -> None:
        steps = [tuple(step) for step in json.loads(listed("--case=resnet50")[0])["steps"]]
        self.assertEqual(list(collections.Counter(steps).values()), [10] * 200)
        self.assertTrue(all(n == 2 and 640 <= h <= 1333 and 640 <= w <= 1333 for n, h, w in steps))
        self.assertLess(sum(a == b for a, b in itertools.pairwise(steps)), 50)

    def test_both_sides_get_the_same_cases_and_are_compared(self) -> None:
        ours = [line("convbias-1x1", forward_us=20), "chatter", line("resnet50-shapes", total_s=8, steps_s=5)]
        theirs = [line("convbias-1x1", forward_us=30), line("resnet50-shapes", total_s=4)]
        flags = ["--case=convbias-1x1", "--case=resnet", "--sizes=3"]
        self.assertEqual(self.drive(ours, theirs, *flags, "--json", str(self.folder / "results")), 0)
        self.assertEqual((self.folder / "given").read_text().splitlines(), listed(*flags))
        rows = [" ".join(row.split()) for row in self.out.getvalue().splitlines()]
        self.assertIn("convbias-1x1 forward, us 20.0 30.0 1.50x", rows)
        self.assertIn("resnet50-shapes total, s 8.0 4.0 0.50x", rows)
        self.assertIn("steps, s 5.0", rows)
        self.assertEqual(json.loads((self.folder / "results").read_text())[1]["ratios"], {"total_s": 0.5})

    def test_a_case_that_one_side_lacks_fails_the_run_and_keeps_the_rest(self) -> None:
        both = [line("convbias-3x3", forward_us=1), line("convbias-1x1", forward_us=1)]
        self.assertEqual(self.drive(both[:1], both, "--case", "convbias"), 1)
        self.assertIn("1.00x", self.out.getvalue())
        self.assertIn("Not timed: convbias-1x1 (auto).", self.err.getvalue())

    def drive_blocks(self, times: dict[str, float], *flags: str) -> int:
        """Each side gives its time to every case, and one without a time is interrupted."""

        def time_side(side: str, command: list[str], _: object, __: str, keep: mock.Mock) -> None:
            if side not in times:
                self.saved = json.loads((self.folder / "results").read_text())
                raise KeyboardInterrupt
            self.assertEqual("--compile" in command, side == "compile")
            self.assertEqual(f"--backend={side}" in command, side not in layers.PEERS)
            keep(side, layers.Timing("basic-stage1", "a GPU", {"forward_backward_us": times[side]}))

        results = str(self.folder / "results")
        with mock.patch.object(layers, "time_side", time_side):
            return layers.main(["--program", PROGRAM, "--case=basic-stage1", "--json", results, *flags])

    def test_a_block_is_timed_on_every_side_against_the_faster_peer(self) -> None:
        self.assertEqual(self.drive_blocks({"auto": 2, "legacy": 5, "graph": 4, "eager": 6, "compile": 3}), 0)
        rows = [" ".join(row.split()) for row in self.out.getvalue().splitlines()]
        self.assertIn("case auto legacy graph eager compile ratio", rows)
        self.assertIn("basic-stage1 with backward, us 2.0 5.0 4.0 6.0 3.0 1.50x", rows)

    def test_a_run_that_is_cut_short_has_saved_what_it_had(self) -> None:
        self.assertEqual(self.drive_blocks({"auto": 2, "eager": 6}), 1)
        self.assertEqual(self.saved[0]["ratios"], {"forward_backward_us": 3})
        self.assertIn("3.00x", self.out.getvalue())

    def test_a_side_that_dies_before_reading_is_reported(self) -> None:
        command = [sys.executable, "-c", "raise SystemExit(3)"]
        keep = mock.Mock()
        layers.time_side("eager", command, os.environ, "x" * 2**20, keep)
        keep.assert_not_called()
        self.assertIn("PyTorch eager failed with exit status 3.", self.err.getvalue())

    def test_bad_arguments_give_2(self) -> None:
        self.assertEqual(layers.main(["--program", PROGRAM, "--case", "vgg"]), 2)
        self.assertEqual(layers.main(["--program", PROGRAM, "--sizes", "0"]), 2)
        self.assertEqual(layers.main(["--program", "true"]), 2)
        self.assertEqual(layers.main(["--program", PROGRAM, "--case=frozen", "--contender=compile"]), 2)


if __name__ == "__main__":
    unittest.main()
