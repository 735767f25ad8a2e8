"""Times twinfuse and PyTorch on single layers, blocks and changing shapes, each alone on the GPU."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from caches import Cache, Job, precompile
from cases import BACKENDS, CONTENDERS
from programs import check_paths, interrupt_on_termination, torch_cudnn, with_cudnn, write_results

TORCH_COMMAND = (sys.executable, str(Path(__file__).with_name("torch_layers.py")))
PEERS = ("eager", "compile")
# In the order in which they run.
SIDES = ("auto", *PEERS, "legacy", "graph")
LABELS = {
    "forward_us": "forward, us",
    "forward_backward_us": "with backward, us",
    "total_s": "total, s",
    "first_plan_s": "  first plan, s",
    "other_plans_s": "  other plans, s",
    "steps_s": "  steps, s",
}


@dataclass(frozen=True)
class Timing:
    """Named as the keys of `twinfuse-bench --json` are."""

    case: str
    device: str
    figures: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    case: str
    kind: str  # "layer", "block" or "shapes".
    description: str  # Its line of `twinfuse-bench --list`.
    timings: dict[str, Timing] = field(default_factory=dict)  # By contender.

    def times(self, figure: str) -> dict[str, float]:
        return {side: each.figures[figure] for side, each in self.timings.items() if figure in each.figures}

    def ratios(self) -> dict[str, float]:
        """The faster peer's times over those of `auto`: above 1 is in twinfuse's favour."""
        ratios = {}
        for figure in LABELS:
            times = self.times(figure)
            if "auto" in times and (peers := [times[peer] for peer in PEERS if peer in times]):
                ratios[figure] = min(peers) / times["auto"]
        return ratios


def contenders_for(kind: str, chosen: Sequence[str] | None) -> list[str]:
    if kind == "block":
        return [side for side in SIDES if side in (chosen or SIDES)]
    return [side for side in SIDES if side in (chosen or ("auto", "eager")) and side != "compile"]


def time_side(
    side: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    cases: str,
    keep: Callable[[str, Timing], None],
) -> None:
    """Hands each timing to `keep` as it comes."""
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(cases)
            for line in process.stdout:
                try:
                    timing = Timing(**json.loads(line))
                except (TypeError, ValueError):
                    print(line, end="", file=sys.stderr)
                    continue
                keep(side, timing)
                figures = ", ".join(f"{key} {value:.1f}" for key, value in timing.figures.items())
                print(f"{CONTENDERS[side]}, {timing.case}: {figures}", file=sys.stderr)
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        print(f"{CONTENDERS[side]} failed with exit status {process.returncode}.", file=sys.stderr)


def table(comparisons: Sequence[Comparison]) -> str:
    sides = [side for side in BACKENDS + PEERS if any(side in each.timings for each in comparisons)]
    rows = [["case", "", *sides, "ratio"]]
    for each in comparisons:
        ratios = each.ratios()
        for i, figure in enumerate(filter(each.times, LABELS)):
            times = each.times(figure)
            cells = (f"{times[side]:.1f}" if side in times else "" for side in sides)
            ratio = f"{ratios[figure]:.2f}x" if figure in ratios else ""
            rows.append([each.case if i == 0 else "", LABELS[figure], *cells, ratio])
    return "\n".join(
        [
            *dict.fromkeys(timing.device for each in comparisons for timing in each.timings.values()),
            "",
            *(("{:<23}{:<18}" + "{:>10}" * (len(sides) + 1)).format(*row).rstrip() for row in rows),
            "",
            "A ratio is PyTorch's better time over auto's: above 1 favours twinfuse.",
        ]
    )


def to_json(comparisons: Sequence[Comparison]) -> str:
    records = [
        {"case": each.case, "timings": asdict(each)["timings"], "ratios": each.ratios()}
        for each in comparisons
        if each.timings
    ]
    return json.dumps(records, indent=2) + "\n"


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", required=True, metavar="PATH", help="twinfuse-bench")
    parser.add_argument(
        "--case",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the cases whose names start so: convbias, frozen, layernorm, bottleneck, basic, resnet50 "
        "(default: all)",
    )
    parser.add_argument(
        "--contender",
        nargs="+",
        action="extend",
        choices=SIDES,
        help="default: all for blocks, auto and eager for the rest; compile takes blocks alone",
    )
    parser.add_argument(
        "--precompile", action="store_true", help="first run torch.compile on the blocks side by side"
    )
    parser.add_argument("--sizes", type=int, metavar="N", help="image sizes in resnet50-shapes")
    parser.add_argument("--explain", action="store_true", help="print what each of twinfuse's plans runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here as they come")
    options = parser.parse_args(arguments)
    check_paths(parser, options.program, options.json)
    return options


def program_command(options: argparse.Namespace, cases: Sequence[str]) -> list[str]:
    return [
        options.program,
        *(f"--case={case}" for case in cases),
        *([] if options.sizes is None else [f"--sizes={options.sizes}"]),
        *(["--explain"] if options.explain else []),
    ]


def parse_listing(listing: str) -> list[Comparison]:
    """Gives none if the text is not that of `twinfuse-bench --list`."""
    comparisons = []
    try:
        for line in listing.splitlines(keepends=True):
            case = json.loads(line)
            kind = "shapes" if "steps" in case else "block" if case["block"] else "layer"
            comparisons.append(Comparison(case["case"], kind, line))
    except (LookupError, TypeError, ValueError):
        return []
    return comparisons


def time_all(options: argparse.Namespace, comparisons: Sequence[Comparison], cache: Cache) -> None:
    """Kind by kind, so that a run cut short has whole comparisons."""

    def keep(side: str, timing: Timing) -> None:
        for each in comparisons:
            if each.case == timing.case:
                each.timings[side] = timing
        if options.json:
            write_results(options.json, to_json(comparisons))

    for kind in dict.fromkeys(each.kind for each in comparisons):
        cases = [each for each in comparisons if each.kind == kind]
        for side in contenders_for(kind, options.contender):
            if side in BACKENDS:
                program = program_command(options, [each.case for each in cases])
                command = [*program, f"--backend={side}", "--json"]
                time_side(side, command, with_cudnn(os.environ, torch_cudnn()), "", keep)
                continue
            if side == "compile" and options.precompile:
                command = [*TORCH_COMMAND, "--compile-only"]
                precompile([Job(each.case, command, cache, each.description) for each in cases])
            command = [*TORCH_COMMAND, *(["--compile"] if side == "compile" else [])]
            environment = os.environ | (cache.open() if side == "compile" else {})
            time_side(side, command, environment, "".join(each.description for each in cases), keep)


def main(arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    command = [*program_command(options, options.case), "--list"]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if listing.returncode != 0:
        return 2 if listing.returncode == 2 else 1
    comparisons = parse_listing(listing.stdout)
    if not comparisons:
        print(f"'{options.program}' lists no cases. Is it twinfuse-bench?", file=sys.stderr)
        return 2
    if not any(contenders_for(each.kind, options.contender) for each in comparisons):
        print("torch.compile is timed on blocks alone, and none was chosen.", file=sys.stderr)
        return 2

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            time_all(options, comparisons, Cache(Path(scratch, "compile")))
        except KeyboardInterrupt:
            print("The run was cut short.", file=sys.stderr)
    if any(each.timings for each in comparisons):
        print(table(comparisons))
    missing = [
        f"{each.case} ({side})"
        for each in comparisons
        for side in contenders_for(each.kind, options.contender)
        if side not in each.timings
    ]
    if missing:
        print(f"Not timed: {', '.join(missing)}.", file=sys.stderr)
    if options.json and not write_results(options.json, to_json(comparisons)):
        return 1
    return 1 if missing else 0


if __name__ == "__main__":
    interrupt_on_termination()
    sys.exit(main(sys.argv[1:]))
