"""Times one case's training step in PyTorch, compiled or eager, replayed as one CUDA graph.

With --replayed the model is fused by twinfuse.torch instead. --plugin and --unfused run it in an ordinary
eager loop, fused and not.
Prints one JSON object.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict

import torch
from cases import (
    CASES,
    LARGEST_SMALL_IMAGE,
    LEARNING_RATE,
    MOMENTUM,
    RUNS,
    WEIGHT_DECAY,
    Case,
    Measurement,
    steps_per_run,
)
from models import build_loss, build_model, fit_to_small_images

WARM_UP_STEPS = 3
# The second includes coordinate descent. Neither makes CUDA graphs, since the whole step is captured.
MODES = {"compile": "default", "autotuned": "max-autotune-no-cudagraphs"}


def build_network(case: Case, device: str = "cuda") -> torch.nn.Module:
    network = build_model(case.model, case.classes)
    if case.image_size <= LARGEST_SMALL_IMAGE:
        fit_to_small_images(network)
    return network.to(device, memory_format=torch.channels_last)


def make_step(case: Case, contender: str) -> Callable[[], torch.Tensor]:
    """Returns a function that takes a whole step on one batch and gives its loss."""
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16}[case.dtype]
    network = build_network(case)
    if contender in ("plugin", "replayed"):
        import twinfuse.torch  # The peers run without it.

        twinfuse.torch.fuse(network)
    forward = torch.compile(network, mode=MODES[contender]) if contender in MODES else network
    optimizer = torch.optim.SGD(
        network.parameters(),
        lr=LEARNING_RATE,
        momentum=MOMENTUM,
        weight_decay=WEIGHT_DECAY,
        nesterov=True,
        fused=True,
    )
    shape = (case.batch, 3, case.image_size, case.image_size)
    images = torch.empty(shape, dtype=dtype, device="cuda", memory_format=torch.channels_last).uniform_(
        -math.sqrt(3), math.sqrt(3)
    )
    loss_of = build_loss(case, network, "cuda")

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        # Autocast's cache of weights does not survive a capture.
        with torch.autocast("cuda", dtype=dtype, cache_enabled=False):
            loss = loss_of(forward(images))
        loss.backward()
        optimizer.step()
        # Detached, so that no autograd node ties the next step to this one's stream.
        return loss.detach()

    return step


def time_steps(step: Callable[[], object], steps: int) -> float:
    """Returns the milliseconds of one."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(steps):
        step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / steps


def describe_device() -> str:
    major, rest = divmod(torch.backends.cudnn.version(), 10000)
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"CUDA {torch.version.cuda}, cuDNN {major}.{rest // 100}.{rest % 100}"
    )


def compile_only(step: Callable[[], object]) -> None:
    """Fills Inductor's cache on a GPU that others are using.

    Triton's launch settings are timed later, as kernels first run, and go to files that caches.py deletes.
    A timing during compilation would shape the cached code itself, so that fails the program.
    """

    def timings() -> int:
        counts = torch._dynamo.utils.counters["inductor"]
        return sum(count for name, count in counts.items() if name.startswith("benchmarking."))

    before: list[int] = []
    after: list[int] = []
    torch._dynamo.on_compile_start(lambda _: before.append(timings()))
    torch._dynamo.on_compile_end(lambda _: after.append(timings()))
    torch.backends.cudnn.benchmark = False
    step()
    torch.cuda.synchronize()
    if not before or before != after:
        sys.exit(
            "Inductor may have timed something while compiling, so its cache is not fit for a timed run."
        )


def measure(case: Case, contender: str) -> Measurement:
    started = time.perf_counter()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    step = make_step(case, contender)
    torch.cuda.synchronize()

    # What is to be captured has to be warmed up away from the default stream.
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
        # The peak of a step, without the scratch of compiling and tuning.
        torch.cuda.reset_peak_memory_stats()
        loss = step()
        peak_bytes = torch.cuda.max_memory_allocated()

    def eager_step() -> None:
        nonlocal loss
        loss = step()

    timed: Callable[[], object] = eager_step
    if contender in ("plugin", "unfused"):
        torch.cuda.synchronize()
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        timed = graph.replay
    time_steps(timed, 1)
    startup_seconds = time.perf_counter() - started

    steps = steps_per_run(time_steps(timed, 1))
    time_steps(timed, steps)
    times = [time_steps(timed, steps) for _ in range(RUNS)]
    return Measurement(
        device=describe_device(),
        ms_per_step=statistics.median(times),
        peak_bytes=peak_bytes,
        startup_seconds=startup_seconds,
        loss=loss.item(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("case", choices=CASES)
    mode = parser.add_mutually_exclusive_group()
    for name, words in (
        ("eager", "without torch.compile"),
        ("autotuned", "with max-autotune and coordinate descent"),
        ("plugin", "after twinfuse.torch.fuse, without a CUDA graph"),
        ("replayed", "after twinfuse.torch.fuse"),
        ("unfused", "without torch.compile or a CUDA graph"),
    ):
        mode.add_argument(f"--{name}", dest="contender", action="store_const", const=name, help=words)
    mode.add_argument("--compile-only", action="store_true", help="for compare.py --precompile")
    options = parser.parse_args()
    case = CASES[options.case]
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU.")
    if options.compile_only:
        compile_only(make_step(case, "compile"))
        return
    measurement = measure(case, options.contender or "compile")
    if not math.isfinite(measurement.loss):
        sys.exit("PyTorch's loss is not finite, so its time means nothing.")
    print(json.dumps(asdict(measurement)))


if __name__ == "__main__":
    main()
