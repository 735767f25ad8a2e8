"""Times twinfuse and eager PyTorch on single layers and on changing shapes, one after the other."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from compare import check_paths, torch_cudnn, with_cudnn, write_results

TORCH_COMMAND = (sys.executable, str(Path(__file__).with_name("torch_layers.py")))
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
    twinfuse: Timing
    torch: Timing

    def ratios(self) -> dict[str, float]:
        """PyTorch's times over twinfuse's: above 1 is in twinfuse's favour."""
        return {name: time / self.twinfuse.figures[name] for name, time in self.torch.figures.items()}


def time_side(
    name: str, command: Sequence[str], environment: Mapping[str, str], cases: str = ""
) -> dict[str, Timing]:
    """Gives what the program measured, even if it then failed. Passes each line on as it comes."""
    timings = {}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(cases)
        for line in process.stdout:
            try:
                timing = Timing(**json.loads(line))
            except (TypeError, ValueError):
                print(line, end="", file=sys.stderr)
                continue
            timings[timing.case] = timing
            figures = ", ".join(f"{key} {value:.1f}" for key, value in timing.figures.items())
            print(f"{name}, {timing.case}: {figures}", file=sys.stderr)
    if process.returncode != 0:
        print(f"{name} failed with exit status {process.returncode}.", file=sys.stderr)
    return timings


def table(comparisons: Sequence[Comparison]) -> str:
    rows = [["case", "", "twinfuse", "PyTorch", "ratio"]]
    for each in comparisons:
        ratios = each.ratios()
        for i, (name, time) in enumerate(each.twinfuse.figures.items()):
            rival = (
                [f"{each.torch.figures[name]:.1f}", f"{ratios[name]:.2f}x"] if name in ratios else ["", ""]
            )
            rows.append([each.twinfuse.case if i == 0 else "", LABELS[name], f"{time:.1f}", *rival])
    return "\n".join(
        [
            f"twinfuse: {comparisons[0].twinfuse.device}",
            f"PyTorch:  {comparisons[0].torch.device}",
            "",
            *("{:<21}{:<18}{:>10}{:>10}{:>8}".format(*row).rstrip() for row in rows),
            "",
            "A ratio is eager PyTorch's time over twinfuse's: above 1 favours twinfuse.",
        ]
    )


def to_json(comparisons: Sequence[Comparison]) -> str:
    return json.dumps([{**asdict(each), "ratios": each.ratios()} for each in comparisons], indent=2) + "\n"


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", required=True, metavar="PATH", help="twinfuse-bench")
    parser.add_argument(
        "--case",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="the cases whose names start so: convbias, frozen, layernorm, resnet50 (default: all)",
    )
    parser.add_argument("--sizes", type=int, metavar="N", help="image sizes in resnet50-shapes")
    parser.add_argument("--explain", action="store_true", help="print what each of twinfuse's plans runs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(arguments)
    check_paths(parser, options.program, options.json)
    return options


def program_command(options: argparse.Namespace) -> list[str]:
    return [
        options.program,
        *(f"--case={case}" for case in options.case),
        *([] if options.sizes is None else [f"--sizes={options.sizes}"]),
        *(["--explain"] if options.explain else []),
    ]


def main(arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    program = program_command(options)
    listing = subprocess.run([*program, "--list"], stdout=subprocess.PIPE, text=True, check=False)
    if listing.returncode != 0:
        return 2 if listing.returncode == 2 else 1
    try:
        cases = [json.loads(line)["case"] for line in listing.stdout.splitlines()]
    except (LookupError, TypeError, ValueError):
        cases = []
    if not cases:
        print(f"'{options.program}' lists no cases. Is it twinfuse-bench?", file=sys.stderr)
        return 2

    torch = time_side("PyTorch", TORCH_COMMAND, os.environ, listing.stdout)
    if not torch:
        return 1
    twinfuse = time_side("twinfuse", [*program, "--json"], with_cudnn(os.environ, torch_cudnn()))
    comparisons = [
        Comparison(twinfuse[case], torch[case]) for case in cases if case in twinfuse and case in torch
    ]
    if comparisons:
        print(table(comparisons))
    if missing := [case for case in cases if case not in twinfuse or case not in torch]:
        print(f"Not compared: {', '.join(missing)}.", file=sys.stderr)
    if options.json and not write_results(options.json, to_json(comparisons)):
        return 1
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
