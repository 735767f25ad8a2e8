"""Batch norms whose statistics span the ranks of a process group.

In PyTorch they exchange just what the library does, in the same order. So one rank can fall back alone.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, distributed, nn

from twinfuse.torch import _private


def ranks(group: Any = None) -> int:
    return (
        distributed.get_world_size(group)
        if distributed.is_available() and distributed.is_initialized()
        else 1
    )


_companions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _all_ranks() -> Any:
    """Not the default group, in which gradients travel at moments that depend on what is fused."""
    world = distributed.group.WORLD
    if world not in _companions:
        _companions[world] = distributed.new_group()
    return _companions[world]


def sum_over_ranks(values: Tensor, group: str) -> None:
    """An empty name stands for all ranks."""
    distributed.all_reduce(values, group=_private.process_group(group) if group else _all_ranks())


@torch.library.custom_op("twinfuse::summed_over_ranks", mutates_args=())
def _summed(values: Tensor, group: str) -> Tensor:
    sum_over_ranks(total := values.clone(), group)
    return total


_summed.register_fake(lambda values, group: torch.empty_like(values))


def _exchange(first: Tensor, second: Tensor, x: Tensor, group: str) -> tuple[Tensor, Tensor, Tensor]:
    """Two sums for each channel and the number of rows, in f64."""
    rows = first.new_full((1,), x.numel() // x.shape[1], dtype=torch.float64)
    total = _summed(torch.cat([first.double(), second.double(), rows]), group)
    return total[: len(first)], total[len(first) : -1], total[-1]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _row_sums(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).reshape(-1, *[1] * (x.dim() - 2))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, invstd: Tensor, group: str
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, invstd)
        ctx.group, wide = group, _wide(x)
        centred = wide - _along_channels(mean, wide)
        return (centred * _along_channels(weight * invstd, wide) + _along_channels(bias, wide)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, invstd = ctx.saved_tensors
        dy = _wide(output_gradients[0])
        normalized = (_wide(x) - _along_channels(mean, dy)) * _along_channels(invstd, dy)
        dbias, dweight, dx = _row_sums(dy), _row_sums(dy * normalized), None
        if ctx.needs_input_grad[0]:
            first, second, rows = _exchange(dbias, dweight, x, ctx.group)
            shift, slope = (_along_channels(each / rows.clamp(min=1), dy) for each in (first, second))
            dx = ((dy - shift - normalized * slope) * _along_channels(weight * invstd, dy)).to(x.dtype)
        return dx, dweight.to(weight.dtype), dbias.to(weight.dtype), None, None, None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: str,
) -> Tensor:
    with torch.no_grad():
        wide, own_rows = _wide(x), x.numel() // x.shape[1]
        pivot = _row_sums(wide) / max(own_rows, 1)
        spread = _row_sums((wide - _along_channels(pivot, wide)).square()).double()
        total = own_rows * pivot.double()
        total, squares, rows = _exchange(total, spread + total * pivot.double(), x, group)
        mean = total / rows.clamp(min=1)
        variance = (squares / rows.clamp(min=1) - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            for running, value in ((running_mean, mean), (running_var, variance * rows / (rows - 1))):
                running.copy_(torch.where(rows > 1, (1 - momentum) * running + momentum * value, running))
    weight = torch.ones_like(pivot) if weight is None else weight
    bias = torch.zeros_like(pivot) if bias is None else bias
    y: Tensor = _Normalize.apply(x, weight, bias, mean, (variance + eps).rsqrt(), group)
    return y


class _Synchronized(nn.SyncBatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not self.training or ranks(self.process_group) == 1:
            return super().forward(input)
        momentum, tracks = self.momentum or 0.0, self.track_running_stats
        if tracks and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / float(self.num_batches_tracked)
        mean, variance = (self.running_mean, self.running_var) if tracks else (None, None)
        group = "" if self.process_group in (None, distributed.group.WORLD) else self.process_group.group_name
        y: Tensor = batch_norm(input, mean, variance, self.weight, self.bias, momentum, self.eps, group)
        return y


@functools.cache
def _synchronized_class(kind: type[nn.SyncBatchNorm]) -> type[nn.Module]:
    """A subclass's own forward reaches ours through super()."""
    return _Synchronized if kind is nn.SyncBatchNorm else type(kind.__name__, (kind, _Synchronized), {})


def twin_of(norm: nn.SyncBatchNorm) -> nn.Module:
    """Shares all of its attributes, and exchanges as the library does."""
    kind: Any = type(norm)
    twin: nn.Module = object.__new__(_synchronized_class(kind))
    object.__setattr__(twin, "__dict__", vars(norm))
    return twin
