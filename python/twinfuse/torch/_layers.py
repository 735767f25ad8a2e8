"""The library's layers as modules.

Each is written in plain PyTorch, and fuses itself as fuse() would.
"""

from typing import Any

import torch
from torch import Tensor, nn

from twinfuse._errors import InvalidArgumentError
from twinfuse.torch._forwards import mark
from twinfuse.torch._owners import path_of, session_of
from twinfuse.torch._session import DEFAULT_SESSION

Size = int | tuple[int, int]


def _conv(in_channels: int, out_channels: int, kernel_size: Size, **options: Any) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, **options)
    conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
    return conv


class Layer(nn.Module):
    _twinfuse_normless = False  # True runs it in twinfuse although it has no batch norm.

    def _fuse_itself(self) -> None:
        mark(self, session_of(self) or DEFAULT_SESSION, path_of(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "forward" not in vars(self):  # As in the pickles of version 0.1.
            self._fuse_itself()


class _Normless(Layer):
    _twinfuse_normless = True


class _Activated(Layer):
    """Ends in an optional residual and ReLU."""

    def __init__(self, relu: bool) -> None:
        super().__init__()
        self.relu = relu

    def _unfused(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _plus(self, y: Tensor, z: Tensor) -> Tensor:
        return y + z

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        total: Tensor = self._unfused(x)
        if z is not None:
            if z.shape != total.shape:
                raise InvalidArgumentError(
                    f"The residual z has the shape {list(z.shape)}; it must have the output's."
                )
            total = self._plus(total, z.to(total.dtype))
        return total.relu() if self.relu else total

    def extra_repr(self) -> str:
        return f"relu={self.relu}"


class ConvBn(_Activated):
    """`relu(bn(conv(x)) + z)`, where the ReLU and `z` are optional."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = False,
        relu: bool = False,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(relu)
        window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        self.conv = _conv(in_channels, out_channels, kernel_size, bias=bias, **window)
        self.bn = nn.BatchNorm2d(out_channels, eps, momentum)
        self._fuse_itself()

    def _unfused(self, x: Tensor) -> Any:
        return self.bn(self.conv(x))


class BatchNorm(_Activated):
    """`relu(bn(x) + z)`, where the ReLU and `z` are optional."""

    def __init__(
        self, channels: int, *, relu: bool = False, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        super().__init__(relu)
        self.bn = nn.BatchNorm2d(channels, eps, momentum)
        self._fuse_itself()

    def _unfused(self, x: Tensor) -> Any:
        return self.bn(x)


class ConvBias(_Activated, _Normless):
    """`relu(alpha1 * conv(x) + alpha2 * z + bias)`, where the ReLU and `z` are optional."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        *,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        relu: bool = False,
        alpha1: float = 1.0,
        alpha2: float = 1.0,
    ) -> None:
        super().__init__(relu)
        self.alpha1, self.alpha2 = alpha1, alpha2
        self.conv = _conv(
            in_channels,
            out_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        )
        self._fuse_itself()

    def _unfused(self, x: Tensor) -> Any:
        if self.alpha1 == 1:
            return self.conv(x)
        y = self.alpha1 * self.conv(x)
        bias = self.conv.bias
        return y if bias is None else y + (1 - self.alpha1) * bias.to(y.dtype)[:, None, None]

    def _plus(self, y: Tensor, z: Tensor) -> Tensor:
        return torch.add(y, z, alpha=self.alpha2)


class _Block(Layer):
    """Has the children of torchvision's block of the same name, but for the ReLU."""

    _depth: int

    def __init__(self, convs: list[nn.Conv2d], stride: Size, eps: float, momentum: float) -> None:
        super().__init__()
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels, eps, momentum))
        in_channels, out_channels = convs[0].in_channels, convs[-1].out_channels
        self.downsample: nn.Module | None = None
        if stride not in (1, (1, 1)) or in_channels != out_channels:
            self.downsample = nn.Sequential(
                _conv(in_channels, out_channels, 1, stride=stride, bias=False),
                nn.BatchNorm2d(out_channels, eps, momentum),
            )
        self._fuse_itself()

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self._depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y if number == 1 else y.relu()))
        return torch.relu(y + (x if self.downsample is None else self.downsample(x)))


def _conv3x3(in_channels: int, out_channels: int, stride: Size, dilation: Size, groups: int) -> nn.Conv2d:
    window = {"stride": stride, "padding": dilation, "dilation": dilation, "groups": groups}
    return _conv(in_channels, out_channels, 3, bias=False, **window)


class BasicBlock(_Block):
    """Two 3x3 convolutions and a shortcut, which is a projection if the shape changes."""

    _depth = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int | None = None,
        *,
        stride: Size = 1,
        dilation: Size = 1,
        groups: int = 1,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        out = in_channels if out_channels is None else out_channels
        convs = [
            _conv3x3(in_channels, out, stride, dilation, groups),
            _conv3x3(out, out, 1, dilation, groups),
        ]
        super().__init__(convs, stride, eps, momentum)


class Bottleneck(_Block):
    """1x1, 3x3 and 1x1 convolutions and a shortcut. `out_channels` defaults to 4 times `width`."""

    _depth = 3

    def __init__(
        self,
        in_channels: int,
        width: int,
        out_channels: int | None = None,
        *,
        stride: Size = 1,
        dilation: Size = 1,
        groups: int = 1,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        convs = [
            _conv(in_channels, width, 1, bias=False),
            _conv3x3(width, width, stride, dilation, groups),
            _conv(width, 4 * width if out_channels is None else out_channels, 1, bias=False),
        ]
        super().__init__(convs, stride, eps, momentum)


class Bias(_Normless):
    """`relu(x + bias)` with one value for each channel, where the ReLU is optional."""

    def __init__(self, channels: int, *, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu
        self.bias = nn.Parameter(torch.zeros(channels))
        self._fuse_itself()

    def forward(self, x: Tensor) -> Tensor:
        y = x + self.bias.to(x.dtype)[:, None, None]
        return y.relu() if self.relu else y


class _OnRows(_Normless):
    """Works on the last dimension of any tensor."""

    def _unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, torch.fx.Proxy):
            return self._unfused(x)
        if x.dim() == 0:
            raise InvalidArgumentError("The input is a scalar; its last dimension must be the channels.")
        y = self._unfused(x.reshape(-1, x.shape[-1]))
        return y.view(*x.shape[:-1], y.shape[1])


class LayerNorm(_OnRows):
    """Normalizes the last dimension."""

    def __init__(self, channels: int, *, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self._fuse_itself()

    def _unfused(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Linear(_OnRows):
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True) -> None:
        super().__init__()
        initialized = nn.Linear(in_features, out_features, bias)
        self.weight = initialized.weight
        self.bias: Tensor | None = initialized.bias
        self._fuse_itself()

    def _unfused(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class MaxPool(_Normless, nn.MaxPool2d):
    """As nn.MaxPool2d, so `stride` defaults to the window's size."""

    def __init__(self, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__(kernel_size, stride, padding)
        self._fuse_itself()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = nn.MaxPool2d.forward(self, x)
        return y


class GlobalAvgPool(_Normless):
    """[N, C, H, W] to [N, C, 1, 1]."""

    def __init__(self) -> None:
        super().__init__()
        self._fuse_itself()

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((-2, -1), keepdim=True)


# Pickles name the public module, which leaves this one free to move.
for _kind in (
    ConvBn,
    BatchNorm,
    ConvBias,
    BasicBlock,
    Bottleneck,
    Bias,
    LayerNorm,
    Linear,
    MaxPool,
    GlobalAvgPool,
):
    _kind.__module__ = "twinfuse.torch"
