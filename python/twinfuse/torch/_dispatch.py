"""Decides whether and how layers run on an input: its type, layout and gradients, eager or compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from twinfuse import _abi
from twinfuse._errors import InvalidArgumentError
from twinfuse._spec import label, placed
from twinfuse.torch import _compiled, _eager
from twinfuse.torch._memory import DTYPES, is_channels_last
from twinfuse.torch._recognize import Member, Unfusable, patch_among
from twinfuse.torch._session import Job, Session

_PLAIN_TENSORS = (Tensor, nn.Parameter)
# Autocast narrows the inputs of convolutions and matrix products only.
_KEEP_THEIR_TYPE = (_abi.BATCH_NORM, _abi.BIAS, _abi.LAYER_NORM, _abi.MAX_POOL, _abi.GLOBAL_AVG_POOL)


def is_traced(x: object) -> bool:
    """By torch.fx, torch.jit.trace or torch.export, whose graphs should run without twinfuse."""
    # PyTorch 2.11's torch.compiler.is_exporting() is also true under torch.compile.
    exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return bool(exporting or tracing) or isinstance(x, torch.fx.Proxy)


def _require_runnable(x: Any, others: Sequence[Tensor]) -> None:
    hooks = nn.modules.module
    if (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        raise Unfusable("there are hooks on all modules")
    if patch := patch_among():
        raise Unfusable(patch)
    if type(x) not in _PLAIN_TENSORS or x.is_nested or x.layout != torch.strided:
        raise Unfusable("its input is not a plain tensor")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise Unfusable("it is under a torch.func transform or forward-mode differentiation")
    if x.dim() != 4 or x.dtype not in DTYPES or not (x.is_cpu or (x.is_cuda and x.dtype != torch.float64)):
        raise Unfusable(f"its input has {x.dim()} dimensions and is {x.dtype} on {x.device}")
    device = x.device
    for each in others:
        if type(each) not in _PLAIN_TENSORS or each.dtype not in DTYPES or each.dim() > 4:
            raise Unfusable("one of its tensors is not a plain floating-point tensor")
        if each.device != device:
            raise Unfusable(f"its input is on {device}, but another of its tensors is on {each.device}")
    if not torch.compiler.is_compiling():
        # An eager call bypasses the dispatcher, which serves these two.
        if torch._C._len_torch_dispatch_stack():
            raise Unfusable("it is under a TorchDispatchMode")
        if x.is_neg() or any(map(Tensor.is_neg, others)):
            raise Unfusable("one of its tensors is a negated view, as of conj().imag")


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _run_job(
    session: Session, members: Sequence[Member], x: Tensor, z: Tensor | None, channels_last: bool
) -> Tensor:
    parameters = [each for member in members for each in member.parameters]
    norms = [norm for member in members for norm in member.norms]
    modes = [mode for member in members for mode in member.spec.training]
    frozen, counters = [], []
    for norm, trains in zip(norms, modes, strict=True):
        if not trains:
            frozen += [norm.weight, norm.bias]
        elif (counter := norm.num_batches_tracked) is not None:
            counters.append(counter)
    job = Job(
        tuple([member.spec for member in members]),
        backward=_needs_gradient([x, *parameters] if z is None else [x, z, *parameters]),
        input_gradient=_needs_gradient([x]),
        frozen_bn_gradients=_needs_gradient(frozen),
        channels_last=channels_last,
    )
    runner = _compiled if torch.compiler.is_compiling() else _eager
    y: Tensor = runner.run(session, job, x, z, parameters, counters)
    return y


def run(
    session: Session, members: Sequence[Member], x: Tensor, z: Tensor | None = None, interior: bool = False
) -> Tensor:
    """Raises Unfusable, before anything has changed, for what only PyTorch can run.

    The result has the layout that PyTorch would give it, unless it is `interior` to a network.
    """
    parameters = [each for member in members for each in member.parameters]
    _require_runnable(x, parameters if z is None else [z, *parameters])
    first = members[0].spec
    if first.in_channels == 0:  # A pool takes any number.
        members = [Member(placed(first, first.path, int(x.shape[1])), [], [])]
    elif x.shape[1] != first.in_channels:
        raise InvalidArgumentError(
            f"{label([first]) or 'The layer'} takes {first.in_channels} channels, "
            f"but its input has the shape {list(x.shape)}."
        )
    if z is not None and z.dim() != 4:
        raise InvalidArgumentError(
            f"The residual z has the shape {list(z.shape)}; it must have the output's."
        )
    channels_last = interior or is_channels_last(x) or any(is_channels_last(each) for each in parameters)
    kind = x.device.type
    if torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        dtype = x.dtype if first.kind in _KEEP_THEIR_TYPE else torch.get_autocast_dtype(kind)
        if x.dtype != dtype:
            x = x.to(dtype, memory_format=torch.channels_last)
        z = None if z is None else z.to(dtype)

    # Members before the first that needs a gradient run apart, so that they save nothing.
    if len(members) > 1 and not _needs_gradient([x]):
        needs = [_needs_gradient(member.parameters) for member in members]
        if True in needs and not needs[0]:
            start = needs.index(True)
            x, members = _run_job(session, members[:start], x, None, True), members[start:]
    return _run_job(session, members, x, z, channels_last)
