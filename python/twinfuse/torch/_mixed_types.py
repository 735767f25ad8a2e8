"""Without autocast, fused layers compute in their input's type, even if their weights have another."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_WITH_WEIGHTS = (functional.conv2d, functional.linear, functional.layer_norm)


def has_mixed_types(module: nn.Module, arguments: Sequence[Any]) -> bool:
    x = arguments[0] if arguments else None
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.device.type not in ("cpu", "cuda"):
        return False
    return not torch.is_autocast_enabled(x.device.type) and any(
        each.dtype != x.dtype for each in module.parameters()
    )


def _cast(each: Any, dtype: torch.dtype) -> Any:
    return each.to(dtype) if isinstance(each, Tensor) and each.dtype != dtype else each


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dtype = torch.float64 if input.dtype == torch.float64 else torch.float32
    mean, variance, weight, bias = [_cast(each, dtype) for each in (running_mean, running_var, weight, bias)]
    y = functional.batch_norm(input, mean, variance, weight, bias, training, momentum, eps)
    if training and mean is not running_mean:
        running_mean.copy_(mean)
        running_var.copy_(variance)
    return y


class MixedTypes(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func is functional.batch_norm:
            return _batch_norm(*args, **options)
        if func not in _WITH_WEIGHTS or not args:
            return func(*args, **options)
        dtype = args[0].dtype
        return func(
            *[_cast(each, dtype) for each in args],
            **{name: _cast(each, dtype) for name, each in options.items()},
        )
