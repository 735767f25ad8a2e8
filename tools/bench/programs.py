"""Starts the contenders' programs and reads what they measure."""

import argparse
import importlib.util
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from cases import BACKENDS, CASES, CHECK_EVERY, IN_PYTORCH, Measurement

TORCH_STEP = (sys.executable, str(Path(__file__).with_name("torch_step.py")))
JAX_STEP = (sys.executable, str(Path(__file__).with_name("jax_step.py")))


class RunError(Exception):
    """A program gave no measurement that can be compared."""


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


def with_plugin(environment: Mapping[str, str], trainer: str) -> dict[str, str]:
    """Points Python at this checkout's package and, unless the user has chosen one, the trainer's library."""
    library = Path(shutil.which(trainer) or trainer).resolve().parents[1] / "lib/libtwinfuse.so"
    folders = [str(Path(__file__).resolve().parents[2] / "python"), environment.get("PYTHONPATH")]
    search_path = os.pathsep.join(filter(None, folders))
    return {"TWINFUSE_LIBRARY": str(library), **environment, "PYTHONPATH": search_path}


def step_command(trainer: str, name: str, contender: str) -> list[str]:
    if contender == "jax":
        return [*JAX_STEP, name]
    if contender in IN_PYTORCH:
        return [*TORCH_STEP, name, *IN_PYTORCH[contender]]
    case = CASES[name]
    return [
        trainer,
        "--benchmark",
        "--json",
        f"--backend={contender if contender in BACKENDS else 'auto'}",
        f"--model={case.model}",
        f"--dtype={case.dtype}",
        f"--batch={case.batch}",
        f"--image-size={case.image_size}",
        f"--classes={case.classes}",
        *([f"--check-every={CHECK_EVERY}"] if contender == "checked" else []),
    ]


def to_measurement(values: Mapping[str, Any]) -> Measurement:
    """Raises TypeError or ValueError unless `values` holds one."""
    measurement = Measurement(
        **{each.name: values[each.name] for each in fields(Measurement) if each.name in values}
    )
    figures = (measurement.ms_per_step, measurement.peak_bytes, measurement.startup_seconds)
    if not isinstance(measurement.device, str) or not all(0 < figure < math.inf for figure in figures):
        raise ValueError("The device is not named, or a figure is not a positive number.")
    return measurement


def pass_on_messages(process: "subprocess.Popen[str]") -> str:
    """Returns the last. Stops a trainer that has fallen back to the CPU, where a case would take hours."""
    assert process.stderr
    last = ""
    for line in process.stderr:
        print(line, end="", file=sys.stderr)
        last = line.strip() or last
        if line.startswith("Device: CPU"):
            raise RunError(f"It found no GPU. {last}")
    return last


def measure(command: Sequence[str], environment: Mapping[str, str]) -> Measurement:
    """Runs a program whose last line of output is a measurement in JSON."""
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True, errors="replace"
            )
        except OSError as error:
            raise RunError(f"It could not be started: {error.strerror}.") from error
        with process:
            try:
                message = pass_on_messages(process)
            except BaseException:
                process.kill()
                raise
        output.seek(0)
        lines = output.read().splitlines()
    try:
        measurement = to_measurement(json.loads(lines[-1]))
    except (LookupError, TypeError, ValueError):
        measurement = None
    # A mismatch fails the trainer, and is the very thing to report.
    if process.returncode != 0 and not (measurement and measurement.mismatches):
        raise RunError(f"It failed with exit status {process.returncode}. {message}".strip())
    if measurement is None:
        raise RunError("It did not print a measurement.")
    return measurement


def write_results(file: Path, text: str) -> bool:
    """Replaces a regular file in one step, so that a run killed meanwhile leaves the earlier results."""
    try:
        if file.exists() and not file.is_file():
            file.write_text(text, encoding="utf-8")
        else:
            target = file.resolve()
            draft = target.with_name(f".{target.name}.{os.getpid()}")
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        print(f"'{file}' cannot be written: {error.strerror}.", file=sys.stderr)
        return False
    return True


def check_paths(parser: argparse.ArgumentParser, program: str, results: Path | None) -> None:
    if shutil.which(program) is None:
        parser.error(f"'{program}' is not a program that can be run.")
    if results and (results.is_dir() or not results.parent.is_dir()):
        parser.error(f"'{results}' is not a file in a folder that exists.")


def interrupt_on_termination() -> None:
    """Lets `timeout` end a run as Ctrl-C does: with a table of what is finished."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
