"""Reads PyTorch's modules as layers. Every call does, so a later change to a module is never missed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from twinfuse import _abi
from twinfuse._spec import Spec, Window, join_path


class Unfusable(Exception):
    """Its argument is the reason, as a clause."""


class Member(NamedTuple):
    """A layer, with its tensors as they are now."""

    spec: Spec
    parameters: list[Tensor]  # With the running statistics, in the library's order.
    norms: list[Any]


class BlockForm(NamedTuple):
    """The children that a block's forward calls, besides its convolutions, norms and downsample."""

    kind: int
    relus: tuple[str, ...]
    extras: tuple[str, ...] = ()  # Each must be None or an Identity.


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_original(kind: type, owner: str, name: str) -> bool:
    """Whether its method of that name is the one that the class `owner` was written with."""
    method = getattr(kind, name, None)
    # A wrapper takes on the name of what it wraps.
    if method is None or hasattr(method, "__wrapped__"):
        return False
    return f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '')}" == f"{owner}.{name}"


Methods = tuple[tuple[type, str, object], ...]  # Each with its class and name.

_PYTORCH_METHODS: Methods = tuple(
    (kind, name, getattr(kind, name) if is_original(kind, f"torch.nn.modules.{owner}", name) else None)
    for kind, owner, name in (
        (nn.Conv2d, "conv.Conv2d", "forward"),
        (nn.Conv2d, "conv.Conv2d", "_conv_forward"),
        (nn.BatchNorm2d, "batchnorm._BatchNorm", "forward"),
        (nn.ReLU, "activation.ReLU", "forward"),
        (nn.MaxPool2d, "pooling.MaxPool2d", "forward"),
        (nn.Sequential, "container.Sequential", "forward"),
    )
)


def patch_among(methods: Methods = _PYTORCH_METHODS) -> str:
    """Names the first that its class no longer has, as a clause. Empty if there is none."""
    for kind, name, method in methods:
        if getattr(kind, name) is not method:
            return f"{kind.__name__}.{name} has been replaced"
    return ""


def _require_plain(module: Any, kind: type[nn.Module], name: str) -> None:
    if type(module) is not kind:
        raise Unfusable(f"{name} is a {type(module).__name__}, not a plain {kind.__name__}")
    if has_hooks(module):
        raise Unfusable(f"{name} has hooks or a forward of its own")


def is_plain_relu(module: nn.Module) -> bool:
    return type(module) is nn.ReLU and not has_hooks(module)


def is_frozen_norm(module: nn.Module) -> bool:
    """By name, so that torchvision need not be installed."""
    kind = type(module)
    return kind.__name__ == "FrozenBatchNorm2d" and kind.__module__ == "torchvision.ops.misc"


def is_norm(module: nn.Module) -> bool:
    """Of any kind, fusable or not."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) or "BatchNorm" in type(module).__name__


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


def _padding(value: Any, kernel: tuple[int, int], dilation: tuple[int, int]) -> tuple[int, int, int, int]:
    if isinstance(value, str) and value == "same":
        down, across = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
        return down // 2, down - down // 2, across // 2, across - across // 2
    height, width = _pair(0 if isinstance(value, str) else value)
    return height, height, width, width


def read_conv(conv: Any, name: str) -> tuple[Window, list[Tensor]]:
    """Returns its window, and its weight and any bias."""
    _require_plain(conv, nn.Conv2d, name)
    if "_conv_forward" in conv.__dict__:
        raise Unfusable(f"{name} has a _conv_forward of its own")
    if conv.padding_mode != "zeros":
        raise Unfusable(f"{name} has padding_mode '{conv.padding_mode}'")
    weight, bias = conv.weight, conv.bias
    if weight is None or weight.dim() != 4:
        raise Unfusable(f"{name} has no weight of four dimensions")
    # Pruning tools replace the weight and leave the module's own sizes behind.
    _, _, height, width = weight.shape
    kernel, dilation = (height, width), _pair(conv.dilation)
    padding = _padding(conv.padding, kernel, dilation)
    window = Window(kernel, _pair(conv.stride), padding, dilation, conv.groups)
    return window, [weight] if bias is None else [weight, bias]


def read_norm(norm: Any, name: str) -> list[Tensor]:
    if type(norm) is not nn.BatchNorm2d and is_frozen_norm(norm):
        _require_plain(norm, type(norm), name)
    else:
        _require_plain(norm, nn.BatchNorm2d, name)
        if not norm.track_running_stats:
            raise Unfusable(f"{name} tracks no running statistics")
        if norm.training and (norm.momentum is None or not 0 <= norm.momentum <= 1):
            raise Unfusable(f"{name} has a momentum that is None or outside 0 to 1")
    weight, bias, mean, variance = norm.weight, norm.bias, norm.running_mean, norm.running_var
    if weight is None or bias is None or mean is None or variance is None:
        raise Unfusable(f"{name} lacks a weight, a bias or running statistics")
    if mean.requires_grad or variance.requires_grad:
        raise Unfusable(f"{name} has running statistics that require a gradient")
    if not norm.eps > 0:
        raise Unfusable(f"{name} has an eps that is not above 0")
    return [weight, bias, mean, variance]


def norm_options(norms: Sequence[Any]) -> dict[str, Any]:
    """The part of a spec that its batch norms decide."""
    training = tuple([type(norm) is nn.BatchNorm2d and norm.training for norm in norms])
    momenta = [norm.momentum for norm, trains in zip(norms, training, strict=True) if trains]
    if any(norm.eps != norms[0].eps for norm in norms) or any(each != momenta[0] for each in momenta):
        raise Unfusable("its batch norms differ in eps or momentum")
    # Either may be a tensor, whose changes a plan's key would miss.
    momentum = float(momenta[0]) if momenta else 0.1
    return {"eps": float(norms[0].eps), "momentum": momentum, "training": training}


def read_conv_bn(conv: Any, norm: Any, conv_name: str, bn_name: str, relu: bool, residual: bool) -> Member:
    window, weights = read_conv(conv, conv_name)
    parameters = weights + read_norm(norm, bn_name)
    spec = Spec(
        _abi.CONV_BN,
        "",
        in_channels=weights[0].shape[1] * window.groups,
        out_channels=weights[0].shape[0],
        window=window,
        bias=len(weights) - 1,
        relu=relu,
        residual=residual,
        conv_name=conv_name,
        bn_name=bn_name,
        **norm_options([norm]),
    )
    return Member(spec, parameters, [norm])


def read_max_pool(pool: Any, path: str, channels: int) -> Member:
    kernel = _pair(pool.kernel_size)
    if pool.ceil_mode or pool.return_indices or _pair(pool.dilation) != (1, 1) or kernel[0] * kernel[1] > 256:
        raise Unfusable("it has ceil_mode, return_indices, a dilation or a window of over 256 elements")
    window = Window(kernel, _pair(pool.stride or kernel), _padding(pool.padding, kernel, (1, 1)))
    return Member(Spec(_abi.MAX_POOL, path, channels, window=window), [], [])


def _block_units(block: nn.Module, form: BlockForm) -> list[tuple[str, Any, str, Any]]:
    """Each convolution and its norm, with their names. The projection is last."""
    children = block._modules
    count = 2 if form.kind == _abi.BASIC_BLOCK else 3
    convs, norms = ("conv1", "conv2", "conv3")[:count], ("bn1", "bn2", "bn3")[:count]
    units = [(convs[i], children.get(convs[i]), norms[i], children.get(norms[i])) for i in range(count)]
    for name in form.relus:
        _require_plain(children.get(name), nn.ReLU, name)
    for name in form.extras:
        extra = getattr(block, name, None)
        if extra is not None and (type(extra) is not nn.Identity or has_hooks(extra)):
            raise Unfusable(f"it also has {name}, a {type(extra).__name__}")
    known = (*convs, *norms, "downsample", *form.relus, *form.extras)
    for name, child in children.items():
        if name not in known and child is not None:
            raise Unfusable(f"it also has {name}, a {type(child).__name__}")
    downsample: Any = block.downsample
    if downsample is not None:
        _require_plain(downsample, nn.Sequential, "downsample")
        if len(downsample) != 2:
            raise Unfusable("its downsample is more than a convolution and a batch norm")
        conv, norm = downsample
        units.append(("downsample.0", conv, "downsample.1", norm))
    return units


def read_block(block: nn.Module, form: BlockForm, path: str) -> Member:
    units = _block_units(block, form)
    convs = [read_conv(conv, name) for name, conv, _, _ in units]
    parameters: list[Tensor] = []
    for (_, weights), (_, _, name, norm) in zip(convs, units, strict=True):
        parameters += weights + read_norm(norm, name)
    norms = [unit[3] for unit in units]
    if len({id(norm) for norm in norms}) < len(norms):
        raise Unfusable("it uses one batch norm twice")

    basic = form.kind == _abi.BASIC_BLOCK
    main, main_weights = convs[0 if basic else 1]
    in_channels = convs[0][1][0].shape[1] * convs[0][0].groups
    width = main_weights[0].shape[0]
    out_channels = width if basic else convs[2][1][0].shape[0]
    pointwise = Window((1, 1), (1, 1), (0, 0, 0, 0))
    # Each window with its output channels, as the library's block has them.
    wanted = (
        [(main, width), (Window(main.kernel, (1, 1), main.padding, main.dilation, main.groups), width)]
        if basic
        else [(pointwise, width), (main, width), (pointwise, out_channels)]
    )
    if main.stride != (1, 1) or in_channels != out_channels:
        wanted.append((Window((1, 1), main.stride, (0, 0, 0, 0)), out_channels))
    if len(wanted) != len(convs):
        raise Unfusable("it must have a downsample if it changes the shape, and only then")
    for (window, weights), expected, unit in zip(convs, wanted, units, strict=True):
        if (window, weights[0].shape[0]) != expected or len(weights) != len(main_weights):
            raise Unfusable(f"{unit[0]} has another filter, stride, width or bias than the standard block's")
    spec = Spec(
        form.kind,
        path,
        in_channels,
        out_channels,
        width=0 if basic else width,
        window=main,
        bias=len(main_weights) - 1,
        **norm_options(norms),
    )
    return Member(spec, parameters, norms)


def read_conv_bn_at(children: Sequence[tuple[str, nn.Module]], path: str) -> tuple[list[Member], int]:
    """Reads a convolution, a norm and any ReLU and max pool off the front. Returns how many it took."""
    (conv_name, conv), (bn_name, norm) = children[0], children[1]
    relu = len(children) > 2 and is_plain_relu(children[2][1])
    first = read_conv_bn(conv, norm, join_path(path, conv_name), join_path(path, bn_name), relu, False)
    taken = 3 if relu else 2
    if len(children) > taken:
        name, pool = children[taken]
        if type(pool) is nn.MaxPool2d and not has_hooks(pool):
            try:
                return [first, read_max_pool(pool, join_path(path, name), first.spec.out_channels)], taken + 1
            except Unfusable:
                pass
    return [first], taken
