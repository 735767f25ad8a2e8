"""Runs the fuzzers. It needs only their programs and the Python files beside it, so they can be copied."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seeds import STARTS

# Inputs have at most 4 KiB, so a larger allocation follows a claim that was not checked.
LIMITS = ["-max_len=4096", "-len_control=100", "-malloc_limit_mb=32", "-timeout=20"]
# The fuzzers write a file for each input. Their messages must be ASCII, so this path is too.
SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev fuzz", description="Runs the fuzzers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(STARTS)}; all by default")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=int, default=60, help="for each fuzzer, going on from the last run")
    length.add_argument("--runs", type=int, help="instead, this many inputs from a fixed seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="fuzzers at a time")
    parser.add_argument("--programs", type=Path, required=True, help="the folder of the NAME_fuzzer programs")
    parser.add_argument("--keep", type=Path, required=True, help="the folder for corpora, logs and findings")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(STARTS):
        parser.error(f"There is no fuzzer '{name}'. Use {', '.join(STARTS)}.")
    if any(
        number is not None and number < 1 for number in (arguments.seconds, arguments.runs, arguments.jobs)
    ):
        parser.error("--seconds, --runs and --jobs must be at least 1.")
    return arguments


def write_start(name: str, folder: Path) -> list[str]:
    """Writes the seeds and the dictionary, and returns libFuzzer's arguments for them."""
    seeds, dictionary = folder / "seeds", folder / "dictionary"
    seeds.mkdir()
    for i, seed in enumerate(STARTS[name].seeds):
        (seeds / str(i)).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in STARTS[name].words)
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
    return [f"-dict={dictionary}", str(seeds)]


def fuzz(name: str, arguments: argparse.Namespace) -> bool:
    """Returns whether it found nothing."""
    program, kept = arguments.programs.resolve() / f"{name}_fuzzer", arguments.keep.resolve() / name
    (kept / "corpus").mkdir(parents=True, exist_ok=True)
    if arguments.runs:
        length = ["-seed=1", "-reload=0", f"-runs={arguments.runs}"]
    else:
        length = [f"-max_total_time={arguments.seconds}", str(kept / "corpus")]
    with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch, (kept / "log").open("wb") as log:
        status = subprocess.call(
            [program, *LIMITS, f"-artifact_prefix={kept}/", *length, *write_start(name, Path(scratch))],
            stderr=log,
            env={"UBSAN_OPTIONS": "print_stacktrace=1", **os.environ, "TMPDIR": scratch},
        )
    output = (kept / "log").read_text(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", output)
    if status == 0 and done:
        print(f"{name}: no finding in {done[1]} inputs, which reached {done[2]} edges", flush=True)
        return True
    report = re.split(r"^#\d+\t.*\n", output, flags=re.MULTILINE)[-1]
    print(f"{report}\n{name}: FAILED. To repeat a finding, give its file to {program}", flush=True)
    return False


def main() -> int:
    arguments = parse_arguments()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(lambda name: fuzz(name, arguments), arguments.names or STARTS))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
