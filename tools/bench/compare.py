"""Times twinfuse, PyTorch and JAX on the same training steps, each alone on the GPU."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import programs
from caches import Cache, Job, precompile
from cases import (
    AGAINST_PEERS,
    BACKENDS,
    CASES,
    CONTENDERS,
    IN_PYTORCH,
    MODELS,
    RIVALS,
    STUDIES,
    USUAL_PEERS,
    Measurement,
)
from results import Comparison, report, to_json

Run = tuple[str, str]  # A case and a contender.


def contenders_for(case: str, asked: Sequence[str] | None) -> Sequence[str]:
    if case not in MODELS:
        return asked or BACKENDS + USUAL_PEERS
    # YOLO's loss waits for the GPU, so its step cannot be captured.
    replayed = () if CASES[case].model == "yolov8n" else ("replayed", "compile")
    return [each for each in asked or ("plugin", "unfused", *replayed) if each in IN_PYTORCH]


def chosen_runs(names: Sequence[str], contenders: Sequence[str] | None) -> list[Run]:
    """Case by case, so that a run cut short has whole comparisons."""
    wanted: dict[str, set[str]] = {}
    for name in names:
        for case, contender in STUDIES.get(name) or [
            (name, each) for each in contenders_for(name, contenders)
        ]:
            wanted.setdefault(case, set()).add(contender)
    return [(case, contender) for case in wanted for contender in CONTENDERS if contender in wanted[case]]


def cache_of(root: Path, case: str, contender: str) -> Cache:
    return Cache(root / case / (contender if contender in RIVALS else "auto"))


def time_run(trainer: str, root: Path, case: str, contender: str) -> Measurement:
    cache = cache_of(root, case, contender)
    warm = cache.is_warm()
    environment = programs.with_cudnn(os.environ | cache.open(), programs.torch_cudnn())
    if contender in ("plugin", "replayed"):
        environment = programs.with_plugin(environment, trainer)
    measurement = programs.measure(programs.step_command(trainer, case, contender), environment)
    return replace(measurement, warm_cache=warm)


def time_all(options: argparse.Namespace, root: Path, comparisons: list[Comparison]) -> bool:
    """Adds to `comparisons` and saves them as it goes. Returns whether every save worked."""
    runs = chosen_runs(options.case or [*AGAINST_PEERS, *STUDIES], options.contender)
    if options.precompile:
        precompile(
            [
                Job(case, [*programs.TORCH_STEP, case, "--compile-only"], cache_of(root, case, contender))
                for case, contender in runs
                if contender == "compile"
            ]
        )
    saved = True
    for case, contender in runs:
        if not comparisons or comparisons[-1].name != case:
            comparisons.append(Comparison(case, CASES[case]))
        print(f"Timing {case}: {CONTENDERS[contender]}.", file=sys.stderr)
        try:
            measurement = time_run(options.trainer, root, case, contender)
            comparisons[-1].measurements[contender] = measurement
            outcome = (
                f"{measurement.ms_per_step:.2f} ms a step, start-up {measurement.startup_seconds:.1f} s."
            )
        except (programs.RunError, OSError) as error:
            outcome = comparisons[-1].failures[contender] = str(error)
        print(f"{case}, {CONTENDERS[contender]}: {outcome}", file=sys.stderr)
        if options.json:
            saved &= programs.write_results(options.json, to_json(comparisons))
    return saved


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--trainer", required=True, metavar="PATH", help="twinfuse-train")
    parser.add_argument(
        "--case",
        nargs="+",
        action="extend",
        choices=[*CASES, *STUDIES],
        metavar="NAME",
        help=f"a step: {', '.join(CASES)}; or of twinfuse alone: {', '.join(STUDIES)} "
        f"(default: the first {len(AGAINST_PEERS)} and the last {len(STUDIES)})",
    )
    parser.add_argument(
        "--contender",
        nargs="+",
        action="extend",
        choices=RIVALS,
        help="default: the trainer's backends and the peers; "
        "for a case such as unet-b32, plugin, replayed, unfused and compile",
    )
    parser.add_argument(
        "--precompile", action="store_true", help="first run torch.compile on all cases side by side"
    )
    parser.add_argument(
        "--cache-dir", type=Path, metavar="DIR", help="keep the caches here (default: start empty, keep none)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    options = parser.parse_args(arguments)
    for case in options.case or []:
        if not contenders_for(case, options.contender):
            parser.error(f"Only PyTorch has the model of {case}. Its contenders are {', '.join(IN_PYTORCH)}.")
    programs.check_paths(parser, options.trainer, options.json)
    if options.cache_dir:
        try:
            options.cache_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"'{options.cache_dir}' cannot be made a folder: {error.strerror}.")
    return options


def main(arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    comparisons: list[Comparison] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            complete = time_all(options, (options.cache_dir or Path(scratch)).resolve(), comparisons)
        except KeyboardInterrupt:
            print("The run was cut short.", file=sys.stderr)
            complete = False
        print(report(comparisons), flush=True)
    mismatches = any(one.mismatches for each in comparisons for one in each.measurements.values())
    return 0 if complete and not mismatches and not any(each.failures for each in comparisons) else 1


if __name__ == "__main__":
    programs.interrupt_on_termination()
    sys.exit(main(sys.argv[1:]))
