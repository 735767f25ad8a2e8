"""Times twinfuse and torch.compile on the same training steps, one after the other."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from cases import CASES, Case, Measurement

GIB = 2**30


class RunError(Exception):
    """A program gave no measurement that can be compared."""


@dataclass(frozen=True)
class Comparison:
    case: str
    twinfuse: Measurement
    torch: Measurement

    def ratios(self) -> dict[str, float]:
        """PyTorch's figures over twinfuse's: above 1 is in twinfuse's favour."""
        return {
            "ms_per_step": self.torch.ms_per_step / self.twinfuse.ms_per_step,
            "peak_bytes": self.torch.peak_bytes / self.twinfuse.peak_bytes,
            "startup_seconds": self.torch.startup_seconds / self.twinfuse.startup_seconds,
        }


def torch_cudnn() -> Path | None:
    """The cuDNN that pip installed for PyTorch, found without importing it."""
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else None
    paths = (Path(folder, "cudnn/lib/libcudnn.so.9") for folder in folders or [])
    return next((path for path in paths if path.is_file()), None)


def with_cudnn(environment: Mapping[str, str], cudnn: Path | None) -> dict[str, str]:
    """Points twinfuse at `cudnn`, unless the user has chosen one."""
    default = {"TWINFUSE_CUDNN": str(cudnn)} if cudnn else {}
    return {**default, **environment}


def trainer_command(trainer: str, case: Case) -> list[str]:
    return [
        trainer,
        "--benchmark",
        "--json",
        f"--model={case.model}",
        f"--dtype={case.dtype}",
        f"--batch={case.batch}",
        f"--image-size={case.image_size}",
        f"--classes={case.classes}",
    ]


def measure(name: str, command: Sequence[str], environment: Mapping[str, str]) -> Measurement:
    """Runs a program whose last line of output is a measurement in JSON."""
    try:
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    except OSError as error:
        raise RunError(f"{name} could not be started: {error.strerror}.") from error
    if done.returncode != 0:
        raise RunError(f"{name} failed with exit status {done.returncode}.")
    try:
        result = json.loads(done.stdout.splitlines()[-1])
        names = (field.name for field in fields(Measurement))
        measurement = Measurement(**{key: result[key] for key in names})
    except (LookupError, TypeError, ValueError) as error:
        raise RunError(f"{name} did not print a measurement.") from error
    if result.get("backend") == "reference":
        raise RunError(f"{name} ran on the CPU: {measurement.device}")
    print(f"{name}: {measurement.ms_per_step:.2f} ms a step", file=sys.stderr)
    return measurement


def compare(case: str, trainer: str) -> Comparison:
    # PyTorch goes first: with no GPU it stops at once, where twinfuse would use the CPU.
    print(f"Timing {case}.", file=sys.stderr)
    torch_step = [sys.executable, str(Path(__file__).with_name("torch_step.py")), case]
    torch = measure("torch.compile", torch_step, os.environ)
    environment = with_cudnn(os.environ, torch_cudnn())
    twinfuse = measure("twinfuse", trainer_command(trainer, CASES[case]), environment)
    return Comparison(case, twinfuse, torch)


def figures(measurement: Measurement) -> list[str]:
    return [
        f"{measurement.ms_per_step:.2f}",
        f"{measurement.peak_bytes / GIB:.2f}",
        f"{measurement.startup_seconds:.1f}",
    ]


def table(comparisons: Sequence[Comparison]) -> str:
    rows = [["case", "", "ms a step", "peak GiB", "start-up s"]]
    for each in comparisons:
        rows += [
            [each.case, "twinfuse", *figures(each.twinfuse)],
            ["", "torch.compile", *figures(each.torch)],
            ["", "ratio", *(f"{ratio:.2f}x" for ratio in each.ratios().values())],
        ]
    lines = [
        f"twinfuse:      {comparisons[0].twinfuse.device}",
        f"torch.compile: {comparisons[0].torch.device}",
        "",
        *("{:<15}{:<14}{:>10}{:>10}{:>12}".format(*row) for row in rows),
        "",
        "A ratio is torch.compile's figure over twinfuse's: above 1 favours twinfuse.",
    ]
    lines += [
        f"In {each.case}, twinfuse skipped the optimizer on an overflow "
        f"in {each.twinfuse.skipped_steps} of its timed steps."
        for each in comparisons
        if each.twinfuse.skipped_steps
    ]
    return "\n".join(lines)


def to_json(comparisons: Sequence[Comparison]) -> str:
    records = [{**asdict(each), **asdict(CASES[each.case]), "ratios": each.ratios()} for each in comparisons]
    return json.dumps(records, indent=2) + "\n"


def write_results(file: Path, text: str) -> bool:
    try:
        file.write_text(text)
    except OSError as error:
        print(f"'{file}' cannot be written: {error.strerror}.", file=sys.stderr)
        return False
    return True


def check_paths(parser: argparse.ArgumentParser, program: str, results: Path | None) -> None:
    if shutil.which(program) is None:
        parser.error(f"'{program}' is not a program that can be run.")
    if results and (results.is_dir() or not results.parent.is_dir()):
        parser.error(f"'{results}' is not a file in a folder that exists.")


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--trainer", required=True, metavar="PATH", help="twinfuse-train")
    parser.add_argument("--case", nargs="+", action="extend", choices=CASES, help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(arguments)
    check_paths(parser, options.trainer, options.json)
    return options


def main(arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    comparisons = []
    status = 0
    for case in dict.fromkeys(options.case or CASES):
        try:
            comparisons.append(compare(case, options.trainer))
        except RunError as error:
            print(f"{case}: {error}", file=sys.stderr)
            status = 1
            break
    if not comparisons:
        return status
    print(table(comparisons))
    if options.json and not write_results(options.json, to_json(comparisons)):
        return 1
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
