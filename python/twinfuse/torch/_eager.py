"""A job as a node of autograd's graph."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinfuse._errors import Error
from twinfuse.torch import _launch, _private
from twinfuse.torch._launch import Origin
from twinfuse.torch._memory import Views


class Prepared:
    """What the calls of one region share. Dynamo's guards keep its tensors' types and strides the same."""

    def __init__(self) -> None:
        self.parameters = Views()
        self.gradients: defaultdict[tuple[bool, ...], Views] = defaultdict(Views)  # By which are wanted.
        self.buffers: list[bool] = []  # For each parameter.


def _in_memory(gradient: Tensor) -> Tensor:
    """Autograd also hands on tensors whose memory does not hold their values."""
    if gradient.layout != torch.strided:
        return gradient.to_dense()
    if not _private.has_memory(gradient):
        raise Error(
            "twinfuse cannot run a batch of backward passes, as for is_grads_batched=True or vectorize=True. "
            "Call twinfuse.torch.unfuse(model) first.",
            "unsupported",
        )
    return gradient.clone() if _private.is_lazy(gradient) else gradient


class Twinfuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, origin: Origin, prepared: Prepared, *tensors: Tensor) -> tuple[Tensor, ...]:
        job = origin.job
        outputs, saved = _launch.forward(origin, tensors, prepared.parameters)
        inputs, parameters = tensors[: len(job.inputs)], tensors[len(job.inputs) :]
        if not prepared.buffers:
            prepared.buffers = [
                type(each) is Tensor and each.dim() == 1 and not each.requires_grad for each in parameters
            ]
        ctx.origin, ctx.prepared, ctx.shapes = origin, prepared, [each.shape for each in inputs]
        # A norm's buffers skip the version check: DistributedDataParallel rewrites them before each forward.
        ctx.buffers = [
            each if is_buffer else None for each, is_buffer in zip(parameters, prepared.buffers, strict=True)
        ]
        ctx.save_for_backward(
            saved,
            *(
                each if use.kept else None
                for each, use in zip((*inputs, *outputs), job.inputs + job.outputs, strict=True)
            ),
            *(
                None if is_buffer else each
                for each, is_buffer in zip(parameters, prepared.buffers, strict=True)
            ),
        )
        ctx.is_spent = False  # Autograd frees saved tensors only after a backward pass that succeeds.
        ctx.set_materialize_grads(False)
        if len(outputs) > 1:
            needs = sum(1 << place for place, need in enumerate(ctx.needs_input_grad[2:]) if need)
            ctx.mark_non_differentiable(
                *(y for y, use in zip(outputs, job.outputs, strict=True) if not use.sources & needs)
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "twinfuse has no double backward, so it cannot run with create_graph=True. "
                "Call twinfuse.torch.unfuse(model) first.",
                "unsupported",
            )
        saved, *kept = ctx.saved_tensors
        if ctx.is_spent:
            raise Error(
                "An earlier backward pass failed halfway, and has overwritten what forward saved. "
                "Run forward again, or give the first backward retain_graph=True.",
                "unsupported",
            )
        # Activation checkpointing may have run another plan since, and offloading gives a copy.
        origin, prepared = _launch.origin_of(saved) or ctx.origin, ctx.prepared
        job = origin.job
        first, last = len(job.inputs), len(job.inputs) + len(job.outputs)
        parameters = [a if b is None else b for a, b in zip(kept[last:], ctx.buffers, strict=True)]
        wanted = ctx.needs_input_grad[2:]
        if any(each is None for each in output_gradients):  # What only those depend on gets None, not zeros.
            reached = 0
            for each, use in zip(output_gradients, job.outputs, strict=True):
                reached |= 0 if each is None else use.sources
            wanted = tuple(want and bool(reached >> place & 1) for place, want in enumerate(wanted))
        given = [
            _launch.new_activation(shape, job.dtype, saved.device, True).zero_()
            if each is None
            else _in_memory(each)
            for each, shape in zip(output_gradients, origin.plan.output_shapes, strict=True)
        ]
        gradients = _launch.new_gradients(job, ctx.shapes, parameters, wanted, saved)
        # Hooks on saved tensors may bring them back in another layout.
        same = _launch.origin_of(saved) is ctx.origin
        views = (prepared.parameters, prepared.gradients[wanted]) if same else (Views(), Views())
        # A checked pass may stop at a mismatch, and be tried again.
        ctx.is_spent = is_last = not _private.retains_graph() and not origin.checked
        inputs, outputs, addresses = kept[:first], kept[first:last], views[0].of(parameters)
        try:
            _launch.backward(origin, inputs, outputs, given, addresses, gradients, saved, views[1], is_last)
        except torch.OutOfMemoryError:  # For the workspace, before anything runs; or in an exchange.
            ctx.is_spent = is_last and job.group is not None
            raise
        return None, None, *gradients


def run(origin: Origin, prepared: Prepared, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not origin.job.backward:
        return _launch.forward(origin, tensors, prepared.parameters)[0]
    outputs: Sequence[Tensor] = Twinfuse.apply(origin, prepared, *tensors)
    return outputs
