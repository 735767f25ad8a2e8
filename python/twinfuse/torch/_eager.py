"""A job as a node of autograd's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinfuse._errors import Error
from twinfuse._spec import backward_reads_output
from twinfuse.torch import _launch
from twinfuse.torch._session import Job, Session


def _forward_and_count(
    session: Session,
    job: Job,
    counters: list[Tensor],
    x: Tensor,
    z: Tensor | None,
    parameters: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    results = _launch.forward(session, job, x, z, parameters)
    if counters:
        torch._foreach_add_(counters, 1)
    return results


def _in_memory(gradient: Tensor) -> Tensor:
    """Autograd also hands on tensors whose memory does not hold their values."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    if not torch._C._has_storage(gradient):
        raise Error(
            "twinfuse cannot run a batch of backward passes, as for is_grads_batched=True or vectorize=True. "
            "Call twinfuse.torch.unfuse(model) first.",
            "unsupported",
        )
    return gradient.clone() if gradient.is_neg() or gradient._is_zerotensor() else gradient


class Twinfuse(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        session: Session,
        job: Job,
        counters: list[Tensor],
        x: Tensor,
        z: Tensor | None,
        *rest: Tensor,
    ) -> Tensor:
        y, saved = _forward_and_count(session, job, counters, x, z, rest)
        ctx.origin = _launch.origin_of(saved)
        # A norm's buffers skip the version check: DistributedDataParallel rewrites them before each forward.
        tracked = [each.requires_grad or type(each) is not Tensor or each.dim() > 1 for each in rest]
        ctx.buffers = [None if track else each for each, track in zip(rest, tracked, strict=True)]
        ctx.save_for_backward(
            x,
            y if backward_reads_output(job.specs) else None,
            saved,
            *(each if track else None for each, track in zip(rest, tracked, strict=True)),
        )
        return y

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "twinfuse has no double backward, so it cannot run with create_graph=True. "
                "Call twinfuse.torch.unfuse(model) first.",
                "unsupported",
            )
        x, y, saved, *tracked = ctx.saved_tensors
        parameters = [a if b is None else b for a, b in zip(tracked, ctx.buffers, strict=True)]
        # Activation checkpointing may have run another plan since, and offloading gives a copy.
        origin = _launch.origin_of(saved) or ctx.origin
        wanted = ctx.needs_input_grad[3:]
        dy = _in_memory(output_gradients[0])
        return None, None, None, *_launch.backward(origin, x, y, dy, parameters, saved, wanted)


def run(
    session: Session, job: Job, x: Tensor, z: Tensor | None, parameters: list[Tensor], counters: list[Tensor]
) -> Tensor:
    if not job.backward:
        return _forward_and_count(session, job, counters, x, z, parameters)[0]
    y: Tensor = Twinfuse.apply(session, job, counters, x, z, *parameters)  # type: ignore[no-untyped-call]
    return y
