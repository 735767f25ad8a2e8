"""A job as a pair of custom operators, for a graph that another backend goes on to compile."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinfuse._errors import Error
from twinfuse.torch import _launch, _private
from twinfuse.torch._job import Job
from twinfuse.torch._memory import Views
from twinfuse.torch._nodes import Refusal, example, require
from twinfuse.torch._outline import Outline
from twinfuse.torch._region import narrowed
from twinfuse.torch._session import Session

_MOST_ELEMENTS = 2**31 - 1


class _Entry(NamedTuple):
    job: Job
    shapes: list[tuple[Any, ...]]  # Of the outputs, in the symbols of the graph that is being compiled.
    replayed: bool  # Inductor records it in a CUDA graph.


# An operator takes no objects. A key stands for the job's content, so graphs cached on disk stay right.
_entries: dict[str, _Entry] = {}


def _replaced(tensors: Sequence[Tensor], positions: Sequence[int], others: Sequence[Tensor]) -> list[Tensor]:
    changes = dict(zip(positions, others, strict=True))
    return [changes.get(position, each) for position, each in enumerate(tensors)]


def _forward(token: str, key: str, tensors: list[Tensor]) -> list[Tensor]:
    """Returns the outputs, the saved buffer and the new running statistics."""
    session, job = Session.find(token), _entries[key].job
    try:
        plan = session.plan(job, tensors[0], keep=_entries[key].replayed)
    except Refusal as refusal:
        raise Error(f"{job.label} was compiled, but cannot run: {refusal}.", "unsupported") from None
    statistics = [tensors[position].clone() for position in job.updated]
    origin = session.origin(plan, job, tensors[0].device)
    outputs, saved = _launch.forward(origin, _replaced(tensors, job.updated, statistics), Views())
    if _launch.is_capturing(saved.device):
        session.recorded[key, tuple(tensors[0].shape), saved.data_ptr()] = origin
    # Only a plan knows the buffer's size, so the graph sees one byte. The storage behind it stays whole.
    return [*outputs, saved.resize_(1), *statistics]


def _fake_forward(token: str, key: str, tensors: list[Tensor]) -> list[Tensor]:
    (job, shapes, _), x = _entries[key], tensors[0]
    outputs = [
        _launch.new_activation(shape, job.dtype, x.device, each.channels_last)
        for shape, each in zip(shapes, job.outputs, strict=True)
    ]
    return [
        *outputs,
        x.new_empty(1, dtype=torch.uint8),
        *(tensors[position].clone() for position in job.updated),
    ]


def _gradients(
    key: str, sizes: list[int], parameters: list[Tensor], saved: Tensor, wanted: list[bool]
) -> Any:
    """`sizes` has each input's number of dimensions, and then its shape."""
    rest = iter(sizes)
    shapes = [[next(rest) for _ in range(rank)] for rank in rest]
    return _launch.new_gradients(_entries[key].job, shapes, parameters, wanted, saved)


def _backward(
    token: str,
    key: str,
    sizes: list[int],
    kept: list[Tensor | None],
    output_gradients: list[Tensor],
    parameters: list[Tensor],
    saved: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    """`kept` has the inputs and then the outputs. Returns the wanted gradients alone."""
    gradients, count = _gradients(key, sizes, parameters, saved, wanted), len(_entries[key].job.inputs)
    # Inductor's CUDA graphs hand the same memory on as another tensor.
    place = (key, tuple(sizes[1 : 1 + sizes[0]]), saved.data_ptr())
    origin = _launch.origin_of(saved) or Session.find(token).recorded.get(place)
    views = Views().of(parameters)
    _launch.backward(origin, kept[:count], kept[count:], output_gradients, views, gradients, saved, Views())
    return [each for each in gradients if each is not None]


def _fake_backward(
    token: str,
    key: str,
    sizes: list[int],
    kept: Any,
    output_gradients: Any,
    parameters: Any,
    saved: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    return [each for each in _gradients(key, sizes, parameters, saved, wanted) if each is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.token, ctx.key, tensors = inputs
    job = _entries[ctx.key].job
    first, outputs = len(job.inputs), output[: len(job.outputs)]
    saved, *statistics = output[len(outputs) :]
    ctx.wanted = [each.requires_grad for each in tensors]
    ctx.sizes = [size for each in tensors[:first] for size in (each.dim(), *each.shape)]
    ctx.mark_non_differentiable(saved, *statistics)
    uses = zip((*tensors[:first], *outputs), job.inputs + job.outputs, strict=True)
    kept = [each if use.kept else None for each, use in uses]
    ctx.save_for_backward(saved, *kept, *_replaced(tensors, job.updated, statistics)[first:])


def _register(suffix: str, **options: Any) -> Any:
    """Returns the forward operator of a new pair."""
    forward = torch.library.custom_op(f"twinfuse::forward{suffix}", _forward, mutates_args=(), **options)
    backward = torch.library.custom_op(f"twinfuse::backward{suffix}", _backward, mutates_args=(), **options)

    def differentiate(ctx: Any, output_gradients: list[Tensor]) -> tuple[Any, ...]:
        job = _entries[ctx.key].job
        saved, *rest = ctx.saved_tensors
        count, given = len(job.inputs) + len(job.outputs), output_gradients[: len(job.outputs)]
        computed = iter(
            backward(ctx.token, ctx.key, ctx.sizes, rest[:count], given, rest[count:], saved, ctx.wanted)
        )
        return None, None, [next(computed) if want else None for want in ctx.wanted]

    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(differentiate, setup_context=_save)
    return forward


_REPLAYABLE = _register("")
_NEVER_REPLAYED = _register(
    "_on_host", **({"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {})
)


def _run(tensors: Sequence[Tensor], token: str, key: str) -> list[Tensor]:
    job = _entries[key].job
    forward = _REPLAYABLE if _entries[key].replayed else _NEVER_REPLAYED
    results: list[Tensor] = forward(token, key, narrowed(job, tensors))
    with torch.no_grad():
        for position, value in zip(job.updated, results[len(job.outputs) + 1 :], strict=True):
            tensors[position].copy_(value)
    return results[: len(job.outputs)]


def replace(outline: Outline, recorded: bool) -> None:
    """Once compiled, a region cannot fall back. So whatever would stop it is looked for now."""
    job, session = outline.job, outline.session
    sizes = [math.prod(each.shape) for each in outline.values]
    require(
        max(sizes, key=_private.size_hint) <= _MOST_ELEMENTS,
        "a tensor of its region has 2^31 elements or more",
    )
    x = example(outline.values[0].node)
    session.plan(job, torch.empty((), device=x.device).expand([*map(_private.size_hint, x.shape)]))
    # A replay would skip a check, and an exchange's work on the host.
    replayed = recorded and session.options.check_every == 0 and job.group is None
    entry = _Entry(job, [(*each.shape, 1, 1)[:4] for each in outline.results], replayed)
    key = hashlib.sha256(repr(entry).encode()).hexdigest()
    _entries[key] = entry
    outline.record()
    outline.replace(_run, session.token, key)
