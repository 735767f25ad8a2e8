"""Times a region's forward and backward against PyTorch's, once, and changes nothing."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from twinfuse._handles import Plan
from twinfuse.torch import _launch, _private
from twinfuse.torch._job import Job
from twinfuse.torch._session import Session, is_deterministic

_ROUNDS = 3  # After one in which cuDNN chooses PyTorch's algorithms.
_MARGIN = 1.03  # Less is noise.
_COPIED_BYTES = 256 << 20  # Far more than a GPU's cache.


def is_due(session: Session, device: torch.device) -> bool:
    """Never where the options or PyTorch's switches ask for a choice that does not depend on timing."""
    options = session.options
    free = (
        options.backend == "auto" and options.tune and options.plant_fault is None and not is_deterministic()
    )
    return device.type == "cuda" and free and not _launch.is_capturing(device) and not _private.in_backward()


def seconds(run: Callable[[], Sequence[Tensor]], leaves: Sequence[Tensor]) -> float:
    """Of the host or the GPU, whichever takes longer."""
    return _shortest(lambda: _differentiate(run(), leaves), leaves[0].device)


def seconds_in_memory(run: Callable[[Sequence[Any]], Sequence[Tensor]], arguments: Sequence[Any]) -> float:
    """How long PyTorch would take if each operator were as fast as a copy of its tensors."""
    moved = _private.bytes_moved(lambda fakes: _differentiate(run(fakes), _leaves(fakes)), arguments)
    return moved / _bandwidth(_leaves(arguments)[0].device)


@functools.cache
def _bandwidth(device: torch.device) -> float:
    first, second = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * _COPIED_BYTES / _shortest(lambda: first.copy_(second), device)


def _leaves(values: Iterable[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor) and each.requires_grad]


def _differentiate(results: Sequence[Tensor], leaves: Sequence[Tensor]) -> None:
    outputs = _leaves(results)
    torch.autograd.grad(outputs, leaves, [each.detach() for each in outputs], allow_unused=True)


def _shortest(run: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(1 + _ROUNDS):
        _wait_for(device)
        start = time.perf_counter()
        run()
        _wait_for(device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def lost(
    plan: Plan,
    job: Job,
    tensors: Sequence[Tensor],
    outside: Sequence[Any],
    ours: Callable[[_launch.Origin, Sequence[Tensor]], Sequence[Tensor]],
    theirs: Callable[[Sequence[Any]], Sequence[Tensor]],
) -> str:
    """Says by how much, as a clause. Empty if twinfuse is as fast."""
    updated = {id(tensors[place]) for place in job.updated}
    copies = {
        id(each): each.clone() if id(each) in updated else each.detach().requires_grad_(each.requires_grad)
        for each in (*tensors, *outside)
        if isinstance(each, Tensor)
    }
    tensors, outside = ([copies.get(id(each), each) for each in group] for group in (tensors, outside))
    leaves = _leaves(copies.values())
    origin, kind, cached = (
        _launch.Origin(plan, job, False),
        leaves[0].device.type,
        torch.is_autocast_cache_enabled(),
    )
    # Activation checkpointing would count what these calls save, and autocast would keep their casts.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each):
        torch.set_autocast_cache_enabled(False)
        try:
            fused = seconds(lambda: ours(origin, tensors), leaves)
            try:
                # With cudnn.benchmark, PyTorch's first step can take a minute.
                if fused <= seconds_in_memory(theirs, outside):
                    return ""
                plain = seconds(lambda: theirs(outside), leaves)
            except torch.OutOfMemoryError:
                plain = math.inf
        finally:
            torch.set_autocast_cache_enabled(cached)
    if fused <= _MARGIN * plain:
        return ""
    return (
        f"its region takes {1000 * fused:.2f} ms a step on this {'GPU' if kind == 'cuda' else 'device'}, "
        f"and {1000 * plain:.2f} in PyTorch; tune=False fuses it anyway"
    )
