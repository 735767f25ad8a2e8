"""Layers as hashable values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from twinfuse import _abi

Shape = tuple[int, int, int, int]  # N, C, H, W


class Window(NamedTuple):
    """Of a convolution or a pool."""

    kernel: tuple[int, int] = (_abi.DEFAULT,) * 2
    stride: tuple[int, int] = (_abi.DEFAULT,) * 2
    padding: tuple[int, int, int, int] = (_abi.DEFAULT,) * 4  # Top, bottom, left, right.
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


class Spec(NamedTuple):
    """twinfuse_layer_options with its defaults, and a place in a model."""

    kind: int
    path: str  # Prefixes the names of its parameters and ops.
    in_channels: int
    out_channels: int = 0
    width: int = 0
    window: Window = Window()
    bias: int = _abi.DEFAULT
    relu: bool = False
    residual: bool = False
    eps: float = 1e-5
    momentum: float = 0.1
    alpha1: float = 1.0
    alpha2: float = 1.0
    conv_name: str = ""
    bn_name: str = ""
    training: tuple[bool, ...] = ()  # For each batch norm, whether it takes the batch's statistics.


def placed(spec: Spec, path: str, in_channels: int) -> Spec:
    """PyTorch 2.7's compiler cannot trace _replace."""
    fields: tuple[Any, ...] = tuple(spec)
    return Spec(spec.kind, path, in_channels, *fields[3:])


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def at_or_below(path: str, ancestor: str) -> bool:
    return not ancestor or f"{path}.".startswith(f"{ancestor}.")


def label(specs: Sequence[Spec]) -> str:
    """The path of the first."""
    return join_path(specs[0].path, specs[0].conv_name)


def backward_reads_output(specs: Sequence[Spec]) -> bool:
    """Only for a last ReLU, as in PyTorch. Any other output may be changed in place."""
    return specs[-1].relu or specs[-1].kind in (_abi.BASIC_BLOCK, _abi.BOTTLENECK)


def output_shape(specs: Sequence[Spec], shape: Shape) -> Shape:
    """Needs no plan, so the sizes may be symbols."""
    n, c, *size = shape
    for spec in specs:
        c = spec.out_channels or c
        kernel, stride, padding, dilation, _ = spec.window
        for axis in range(2):
            if spec.kind == _abi.GLOBAL_AVG_POOL:
                size[axis] = 1
            elif kernel[axis] != _abi.DEFAULT:
                reach = dilation[axis] * (kernel[axis] - 1) + 1
                padded = size[axis] + padding[2 * axis] + padding[2 * axis + 1]
                size[axis] = (padded - reach) // stride[axis] + 1
    return n, c, size[0], size[1]
