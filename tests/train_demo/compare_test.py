"""Tests compare.py and chart.py without a GPU, PyTorch or JAX. tools/bench/ must be on PYTHONPATH."""

import contextlib
import importlib
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock
from xml.etree import ElementTree

import chart
import compare
import programs
from cases import CASES, Measurement
from results import Comparison, report, to_json

OURS = Measurement("GPU, cuDNN 9", 20.0, 2**31, 4.0, loss=6.5)
THEIRS = Measurement("GPU, PyTorch 2", 30.0, 2**30, 50.0, loss=6.6)
SVG = "{http://www.w3.org/2000/svg}"

# Stands in for every contender. $FAULTS maps one to what goes wrong with it.
FAKE = """
import json, os, pathlib, signal, sys, time
flags = dict(word.lstrip("-").partition("=")[::2] for word in sys.argv[1:])
modes = ("compile-only", "check-every", "eager", "jax", "plugin", "replayed", "unfused")
who = next((flag for flag in modes if flag in flags), None)
who = who or flags.get("backend", "compile")
fault = json.loads(os.environ["FAULTS"]).get(who)
cache = pathlib.Path(os.environ["TWINFUSE_CACHE_DIR" if "backend" in flags else "TORCHINDUCTOR_CACHE_DIR"])
found = sorted(path.name for path in cache.glob("*"))
cache.mkdir(exist_ok=True)
(cache / "code").touch()
if who == "compile-only":
    (cache / "kernel.best_config").touch()
if fault == "absent":
    sys.exit("No module named 'jax'")
if fault == "cpu":
    print("Device: CPU (no driver)", file=sys.stderr, flush=True)
    time.sleep(600)
if fault == "timeout":
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)
if who != "compile-only":
    times = dict(auto=20, legacy=40, graph=25, plugin=25, compile=32, jax=30, eager=50)
    times |= dict(replayed=16, unfused=64)
    ms = {"check-every": 21, **times}[who]
    result = {"ms_per_step": ms, "peak_bytes": 2**31, "startup_seconds": 3 if found else 40, "loss": 6.5}
    print(json.dumps({"device": f"{who} found {found}", **result, "mismatches": 2 if fault else 0}))
sys.exit(1 if fault else 0)
"""


class BenchTest(unittest.TestCase):
    def setUp(self) -> None:
        self.out, self.err = io.StringIO(), io.StringIO()
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(contextlib.redirect_stdout(self.out))
        stack.enter_context(contextlib.redirect_stderr(self.err))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.file = self.folder / "results.json"


class CompareTest(BenchTest):
    def setUp(self) -> None:
        super().setUp()
        self.fake = self.folder / "fake"
        self.fake.write_text(f"#!{sys.executable} -S{FAKE}")
        self.fake.chmod(0o700)
        self.arguments = ["--trainer", str(self.fake), "--json", str(self.file)]

    def drive(self, *flags: str, faults: dict[str, str] | None = None) -> int:
        with (
            mock.patch.multiple(programs, TORCH_STEP=[self.fake], JAX_STEP=[self.fake, "jax"]),
            mock.patch.dict(os.environ, FAULTS=json.dumps(faults or {})),
        ):
            return compare.main([*self.arguments, *flags])

    def record(self) -> Any:
        return json.loads(self.file.read_text())[0]

    def rows(self) -> list[str]:
        return [" ".join(row.split()) for row in self.out.getvalue().splitlines()]

    def measure(self, output: str, status: int = 0) -> Measurement:
        script = f"import sys; print(sys.argv[1]); sys.exit({status})"
        return programs.measure([sys.executable, "-c", script, output], os.environ)

    def test_ratios_are_against_the_fastest_peer(self) -> None:
        self.assertEqual(self.drive("--case=resnet50-f16"), 0)
        self.assertIn("resnet50-f16 twinfuse 20.00 1.50x 2.00 40.0 empty", self.rows())
        self.assertIn("twinfuse legacy 40.00 0.75x 2.00 40.0 empty", self.rows())
        self.assertIn("PyTorch eager 50.00 0.60x 2.00 40.0 empty", self.rows())
        self.assertEqual(self.record()["fastest_peer"], "jax")
        self.assertEqual(self.record()["ratios"]["graph"], 1.2)
        self.assertEqual(self.record()["batch"], 256)

    def test_the_plugin_is_compared_with_torch_compile(self) -> None:
        self.assertEqual(self.drive("--case=resnet50-bf16", "--contender", "plugin", "compile"), 0)
        self.assertIn("resnet50-bf16 twinfuse.torch 25.00 1.28x 2.00 40.0 empty", self.rows())
        environment = programs.with_plugin({}, "/build/bin/twinfuse-train")
        self.assertEqual(environment["TWINFUSE_LIBRARY"], "/build/lib/libtwinfuse.so")
        self.assertTrue(Path(environment["PYTHONPATH"], "twinfuse").is_dir())

    def test_a_model_that_only_pytorch_has_gets_pytorchs_contenders(self) -> None:
        self.assertEqual(self.drive("--case=unet-b32"), 0)
        self.assertEqual(
            self.record()["ratios"], {"plugin": 1.28, "replayed": 2, "unfused": 0.5, "compile": 1}
        )
        with self.assertRaises(SystemExit):
            self.drive("--case=unet-b32", "--contender=auto")
        self.assertIn("Only PyTorch has the model of unet-b32", self.err.getvalue())

    def test_a_contender_that_fails_loses_no_other(self) -> None:
        self.assertEqual(self.drive("--case=resnet18-f16", faults={"jax": "absent", "legacy": "cpu"}), 1)
        self.assertEqual(set(self.record()["measurements"]), {"auto", "graph", "compile", "eager"})
        self.assertEqual(self.record()["ratios"]["auto"], 1.6)
        self.assertIn("JAX is missing. It failed with exit status 1. No module named", self.out.getvalue())
        self.assertIn("no GPU", self.record()["failures"]["legacy"])

    def test_a_run_that_is_cut_short_keeps_what_it_had(self) -> None:
        done = subprocess.run(
            [sys.executable, "-B", compare.__file__, *self.arguments, "--contender", "auto", "legacy"],
            env=os.environ | {"FAULTS": json.dumps({"legacy": "timeout"})},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(done.returncode, 1)
        self.assertIn("20.00", done.stdout)
        self.assertEqual(list(self.record()["measurements"]), ["auto", "warm", "checked"])

    def test_start_up_is_timed_on_an_empty_cache_and_then_a_warm_one(self) -> None:
        for _ in range(2):
            self.assertEqual(self.drive("--case=startup"), 0)
            runs = self.record()["measurements"].values()
            self.assertEqual([(run["startup_seconds"], run["warm_cache"]) for run in runs], [(40, 0), (3, 1)])

    def test_the_check_has_a_cost_and_a_mismatch_fails_the_run(self) -> None:
        self.assertEqual(self.drive("--case=check", faults={"check-every": "mismatch"}), 1)
        self.assertRegex(self.out.getvalue(), r"--check-every 100 costs 5\.0%.* 2 mismatches")

    def test_scaling_is_per_image(self) -> None:
        self.assertEqual(self.drive("--case=scaling"), 0)
        self.assertIn("32 625.0 64.00", self.rows())
        self.assertIn("1024 19.5 2.00", self.rows())

    def test_studies_share_the_runs_of_their_case(self) -> None:
        runs = compare.chosen_runs(["check", "resnet18-f16", "resnet50-f16", "startup"], ["jax"])
        first = [("resnet50-f16", contender) for contender in ("auto", "warm", "checked", "jax")]
        self.assertEqual(runs, [*first, ("resnet18-f16", "jax")])

    def test_precompiling_keeps_code_but_no_tuning(self) -> None:
        self.assertEqual(self.drive("--case=resnet18-f16", "--precompile"), 0)
        runs = self.record()["measurements"]
        self.assertEqual(runs["compile"]["device"], "compile found ['code']")
        self.assertEqual([contender for contender in runs if runs[contender]["warm_cache"]], ["compile"])

    def test_a_failed_precompile_leaves_nothing_even_for_a_later_run(self) -> None:
        flags = ["--case=resnet18-f16", "--contender=compile", "--cache-dir", str(self.folder / "kept")]
        with mock.patch.object(compare, "time_run", side_effect=KeyboardInterrupt):
            self.drive(*flags, "--precompile", faults={"compile-only": "timed"})
        self.assertTrue(list(self.folder.rglob("*.best_config")))
        self.assertEqual(self.drive(*flags), 0)
        self.assertEqual(self.record()["measurements"]["compile"]["device"], "compile found []")
        self.assertFalse(self.record()["measurements"]["compile"]["warm_cache"])

    def test_table_owns_up_to_skipped_steps(self) -> None:
        skipping = Comparison("it", CASES["resnet50-f16"], {"auto": replace(OURS, skipped_steps=3)})
        self.assertIn("in 3 of its timed steps", report([skipping]))

    def test_trainer_gets_the_whole_case(self) -> None:
        self.assertEqual(
            " ".join(programs.step_command("train", "resnet18-bf16", "checked")),
            "train --benchmark --json --backend=auto --model=resnet18 --dtype=bf16 --batch=512 "
            "--image-size=32 --classes=10 --check-every=100",
        )

    def test_measurement_is_the_last_line(self) -> None:
        line = json.dumps({**asdict(OURS), "backend": "auto"})
        self.assertEqual(self.measure(f"chatter\n{line}"), OURS)

    def test_failed_or_garbled_runs_are_not_compared(self) -> None:
        for output, status, cause in [
            (json.dumps(asdict(OURS)), 3, "exit status 3"),
            ("chatter", 0, "did not print"),
            ("{}", 0, "did not print"),
            (json.dumps({**asdict(OURS), "ms_per_step": 0}), 0, "did not print"),
        ]:
            with self.assertRaisesRegex(programs.RunError, cause):
                self.measure(output, status)

    def test_pytorchs_cudnn_is_used_unless_one_is_chosen(self) -> None:
        library = self.folder / "nvidia/cudnn/lib/libcudnn.so.9"
        only_this_folder = mock.patch.object(sys, "path", [str(self.folder)])
        with only_this_folder:
            self.assertIsNone(programs.torch_cudnn())
        library.parent.mkdir(parents=True)
        library.touch()
        importlib.invalidate_caches()  # Since Python 3.12 it imports from the standard library.
        with only_this_folder:
            self.assertEqual(programs.torch_cudnn(), library)
        chosen = {"TWINFUSE_CUDNN": "mine"}
        self.assertEqual(programs.with_cudnn({}, library), {"TWINFUSE_CUDNN": str(library)})
        self.assertEqual(programs.with_cudnn(chosen, library), chosen)
        self.assertEqual(programs.with_cudnn({}, None), {})

    def test_bad_arguments_exit_with_2(self) -> None:
        for arguments in [
            ["--trainer", str(self.folder / "absent")],
            ["--case", "vgg"],
            ["--contender", "caffe"],
            ["--cache-dir", str(self.fake)],
            ["--json", str(self.folder / "absent/out")],
        ]:
            with self.assertRaises(SystemExit) as raised:
                self.drive(*arguments)
            self.assertEqual(raised.exception.code, 2)
            self.assertIn(arguments[-1], self.err.getvalue())


class ChartTest(BenchTest):
    def draw(self, *runs: dict[str, Measurement] | str) -> ElementTree.Element:
        files = [self.folder / f"{i}.json" for i in range(len(runs))]
        for file, run in zip(files, runs, strict=True):
            case = CASES["resnet50-f16"]
            file.write_text(run if isinstance(run, str) else to_json([Comparison("it", case, run)]))
        self.assertEqual(chart.main([*map(str, files), "--out", str(self.folder / "chart.svg")]), 0)
        return ElementTree.parse(self.folder / "chart.svg").getroot()

    def test_bars_are_as_long_as_the_speeds(self) -> None:
        svg = self.draw({"compile": THEIRS, "auto": OURS, "warm": OURS})
        ours, theirs = (float(bar.attrib["width"]) for bar in svg.iter(f"{SVG}rect"))
        self.assertAlmostEqual(ours / theirs, 1.5, places=2)
        self.assertIn("1.50x, 20.00 ms", list(svg.itertext()))
        self.assertIn("ResNet-50, f16, batch 256, 224 px", list(svg.itertext()))

    def test_a_model_that_only_the_plugin_runs_is_drawn(self) -> None:
        run = Comparison("it", CASES["regnet_y-b256"], {"replayed": OURS, "compile": THEIRS})
        svg = self.draw(to_json([run]))
        bold = [text.text for text in svg.iter(f"{SVG}text") if text.get("font-weight") == "bold"]
        self.assertEqual(bold[1:], ["Through fuse(), replayed", "RegNetY-3.2GF", "1.50x, bf16, batch 256"])
        theirs, ours = (float(bar.attrib["width"]) for bar in svg.iter(f"{SVG}rect"))
        self.assertAlmostEqual(ours / theirs, 1.5, places=2)

    def test_text_stays_text(self) -> None:
        svg = self.draw({"auto": replace(OURS, device='</text><a b="&">\x01!'), "jax": THEIRS})
        self.assertIn('</text><a b="&"> !', list(svg.itertext()))

    def test_no_ratio_spans_two_runs(self) -> None:
        svg = self.draw({"auto": OURS, "jax": THEIRS}, {"auto": OURS, "eager": THEIRS}, {"auto": THEIRS})
        self.assertNotIn("JAX", list(svg.itertext()))
        self.assertIn("1.50x, 20.00 ms", list(svg.itertext()))

    def test_results_with_nothing_to_draw_exit_with_2(self) -> None:
        for run in ["", "[1]", '{"case": 1}', "[]", {"auto": OURS}, {"jax": THEIRS}]:
            with self.assertRaises(SystemExit) as raised:
                self.draw(run)
            self.assertEqual(raised.exception.code, 2)
            self.assertFalse((self.folder / "chart.svg").exists())


if __name__ == "__main__":
    unittest.main()
