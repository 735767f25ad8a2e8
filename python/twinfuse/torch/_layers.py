"""The library's layers as modules.

Their parameters lie in ordinary PyTorch children, which also compute whatever twinfuse cannot run.
"""

from typing import Any

import torch
from torch import Tensor, nn

from twinfuse import _abi
from twinfuse._errors import InvalidArgumentError
from twinfuse._spec import Spec, placed
from twinfuse.torch import _dispatch, _recognize
from twinfuse.torch._recognize import BlockForm, Member, Unfusable
from twinfuse.torch._session import DEFAULT_SESSION
from twinfuse.torch._site import Fusable, Survey

Size = int | tuple[int, int]


def _conv(in_channels: int, out_channels: int, kernel_size: Size, **options: Any) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, **options)
    conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
    return conv


class _Layer(Fusable):
    _twinfuse_session = DEFAULT_SESSION

    def _read(self, residual: bool = False) -> Member:
        """Without its path."""
        raise NotImplementedError

    def _survey(self) -> Survey:
        return self._survey_whole(self._read)

    def _fused(self, x: Tensor, z: Tensor | None = None) -> Tensor | None:
        def read() -> list[Member]:
            spec, parameters, norms = self._read(z is not None)
            return [Member(placed(spec, self._twinfuse_path, spec.in_channels), parameters, norms)]

        return self._try_fused(read, x, z)


class _Activated(_Layer):
    """Ends in an optional residual and ReLU."""

    def __init__(self, relu: bool) -> None:
        super().__init__()
        self.relu = relu

    def _unfused(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _scaled(self, z: Tensor) -> Tensor:
        return z

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        y = self._fused(x, z)
        if y is not None:
            return y
        total: Tensor = self._unfused(x) if z is None else self._unfused(x) + self._scaled(z)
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

    def _read(self, residual: bool = False) -> Member:
        return _recognize.read_conv_bn(self.conv, self.bn, "conv", "bn", self.relu, residual)

    def _unfused(self, x: Tensor) -> Any:
        return self.bn(self.conv(x))


class BatchNorm(_Activated):
    """`relu(bn(x) + z)`, where the ReLU and `z` are optional."""

    def __init__(
        self, channels: int, *, relu: bool = False, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        super().__init__(relu)
        self.bn = nn.BatchNorm2d(channels, eps, momentum)

    def _read(self, residual: bool = False) -> Member:
        parameters = _recognize.read_norm(self.bn, "bn")
        options = _recognize.norm_options([self.bn])
        spec = Spec(_abi.BATCH_NORM, "", len(parameters[0]), relu=self.relu, residual=residual, **options)
        return Member(spec, parameters, [self.bn])

    def _unfused(self, x: Tensor) -> Any:
        return self.bn(x)


class ConvBias(_Activated):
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

    def _read(self, residual: bool = False) -> Member:
        window, parameters = _recognize.read_conv(self.conv, "conv")
        if len(parameters) != 2:
            raise Unfusable("conv has no bias")
        out_channels, per_group = parameters[0].shape[:2]
        spec = Spec(
            _abi.CONV_BIAS,
            "",
            per_group * window.groups,
            out_channels,
            window=window,
            relu=self.relu,
            residual=residual,
            alpha1=self.alpha1,
            alpha2=self.alpha2,
            conv_name="conv",
        )
        return Member(spec, parameters, [])

    def _unfused(self, x: Tensor) -> Any:
        y = self.alpha1 * self.conv(x)
        bias = self.conv.bias
        return y if bias is None else y + (1 - self.alpha1) * bias.to(y.dtype)[:, None, None]

    def _scaled(self, z: Tensor) -> Tensor:
        return self.alpha2 * z


class _Block(_Layer):
    """Has the children of torchvision's block of the same name, but for the ReLU."""

    _form: BlockForm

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

    def _block_form(self) -> BlockForm | None:
        return self._form if type(self).forward is _Block.forward else None

    def _read(self, residual: bool = False) -> Member:
        return _recognize.read_block(self, self._form, "")

    def forward(self, x: Tensor) -> Tensor:
        fused = self._fused(x)
        if fused is not None:
            return fused
        y = x
        for number in range(1, 3 if self._form.kind == _abi.BASIC_BLOCK else 4):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y if number == 1 else y.relu()))
        return torch.relu(y + (x if self.downsample is None else self.downsample(x)))


def _conv3x3(in_channels: int, out_channels: int, stride: Size, dilation: Size, groups: int) -> nn.Conv2d:
    window = {"stride": stride, "padding": dilation, "dilation": dilation, "groups": groups}
    return _conv(in_channels, out_channels, 3, bias=False, **window)


class BasicBlock(_Block):
    """Two 3x3 convolutions and a shortcut, which is a projection if the shape changes."""

    _form = BlockForm(_abi.BASIC_BLOCK, ())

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

    _form = BlockForm(_abi.BOTTLENECK, ())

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


class Bias(_Layer):
    """`relu(x + bias)` with one value for each channel, where the ReLU is optional."""

    def __init__(self, channels: int, *, relu: bool = False) -> None:
        super().__init__()
        self.relu = relu
        self.bias = nn.Parameter(torch.zeros(channels))

    def _read(self, residual: bool = False) -> Member:
        return Member(Spec(_abi.BIAS, "", len(self.bias), relu=self.relu), [self.bias], [])

    def forward(self, x: Tensor) -> Tensor:
        y = self._fused(x)
        if y is not None:
            return y
        y = x + self.bias.to(x.dtype)[:, None, None]
        return y.relu() if self.relu else y


class _OnRows(_Layer):
    """Works on the last dimension of any tensor."""

    def _unfused(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if _dispatch.is_traced(x):
            return self._unfused(x)
        if x.dim() == 0:
            raise InvalidArgumentError("The input is a scalar; its last dimension must be the channels.")
        y = self._fused(x.reshape(-1, x.shape[-1], 1, 1))
        return self._unfused(x) if y is None else y.view(*x.shape[:-1], y.shape[1])


class LayerNorm(_OnRows):
    """Normalizes the last dimension."""

    def __init__(self, channels: int, *, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def _read(self, residual: bool = False) -> Member:
        return Member(Spec(_abi.LAYER_NORM, "", len(self.weight), eps=self.eps), [self.weight, self.bias], [])

    def _unfused(self, x: Tensor) -> Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class Linear(_OnRows):
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True) -> None:
        super().__init__()
        initialized = nn.Linear(in_features, out_features, bias)
        self.weight = initialized.weight
        self.bias: Tensor | None = initialized.bias

    def _read(self, residual: bool = False) -> Member:
        out_features, in_features = self.weight.shape
        parameters = [self.weight] if self.bias is None else [self.weight, self.bias]
        return Member(
            Spec(_abi.LINEAR, "", in_features, out_features, bias=len(parameters) - 1), parameters, []
        )

    def _unfused(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class MaxPool(_Layer, nn.MaxPool2d):
    """As nn.MaxPool2d, so `stride` defaults to the window's size."""

    def __init__(self, kernel_size: Size, *, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__(kernel_size, stride, padding)

    def _read(self, residual: bool = False) -> Member:
        return _recognize.read_max_pool(self, "", 0)

    def forward(self, x: Tensor) -> Tensor:
        y = self._fused(x)
        return nn.MaxPool2d.forward(self, x) if y is None else y


class GlobalAvgPool(_Layer):
    """[N, C, H, W] to [N, C, 1, 1]."""

    def _read(self, residual: bool = False) -> Member:
        return Member(Spec(_abi.GLOBAL_AVG_POOL, "", 0), [], [])

    def forward(self, x: Tensor) -> Tensor:
        y = self._fused(x)
        return x.mean((-2, -1), keepdim=True) if y is None else y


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
