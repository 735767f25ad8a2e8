"""Gives each program a cache of its own, and fills those of torch.compile side by side."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# Each job holds a whole step's memory on the GPU, and starts compilers of its own.
MAX_JOBS = 5
CORES_PER_JOB = 2
REMOTE_CACHES = ("AUTOTUNE", "BUNDLED_AUTOTUNE", "FX_GRAPH", "AUTOGRAD")


@dataclass(frozen=True)
class Cache:
    folder: Path

    @property
    def shared_mark(self) -> Path:
        """Exists while the folder may hold a timing from a shared GPU, and so outlasts a killed run."""
        return self.folder / "gpu-was-shared"

    def is_warm(self) -> bool:
        return not self.shared_mark.exists() and any(path.is_file() for path in self.folder.rglob("*"))

    def open(self) -> dict[str, str]:
        """Returns the variables that keep a program's caches here, after dropping any that are unfair."""
        if self.shared_mark.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        return {
            "TWINFUSE_CACHE_DIR": str(self.folder / "twinfuse"),
            "CUDA_CACHE_PATH": str(self.folder / "cuda"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "JAX_COMPILATION_CACHE_DIR": str(self.folder / "jax"),
            **{f"TORCHINDUCTOR_{name}_REMOTE_CACHE": "0" for name in REMOTE_CACHES},
        }


@dataclass(frozen=True)
class Job:
    """A program that compiles, and fails if a timing went into the code. See torch_step.compile_only."""

    name: str
    command: Sequence[str]
    cache: Cache
    stdin: str = ""


def precompile(jobs: Sequence[Job]) -> None:
    """Fills the caches that are empty. What stays in them is compiled code, and no result of tuning.

    cudnn.benchmark's choices end with their process, and Triton's are deleted here. JAX cannot take part:
    XLA tunes as it compiles, and caches the outcome as one executable.
    """
    jobs = [job for job in jobs if not job.cache.is_warm()]
    variables = {job.cache: job.cache.open() for job in jobs}
    for cache in variables:
        cache.shared_mark.touch()

    def run(job: Job) -> bool:
        print(f"Compiling {job.name}.", file=sys.stderr)
        environment = os.environ | variables[job.cache]
        done = subprocess.run(job.command, env=environment, input=job.stdin, text=True, check=False)
        if done.returncode != 0:
            print(f"{job.name} was not compiled ahead, and will start with an empty cache.", file=sys.stderr)
        return done.returncode == 0

    with ThreadPoolExecutor(min(MAX_JOBS, max((os.cpu_count() or 1) // CORES_PER_JOB, 1))) as pool:
        outcomes = list(pool.map(run, jobs))
    failed = {job.cache for job, compiled in zip(jobs, outcomes, strict=True) if not compiled}
    for cache in variables.keys() - failed:
        for choice in list(cache.folder.rglob("*.best_config")):
            choice.unlink()
        cache.shared_mark.unlink()
