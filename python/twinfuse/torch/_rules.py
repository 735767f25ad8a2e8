"""PyTorch's operators as nodes of a network. Each rule has its operator's own signature, after the draft."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from twinfuse.torch import _idioms, _sync
from twinfuse.torch._draft import Constant, Draft, Value, shape_of
from twinfuse.torch._nodes import Refusal, constant, example, operator_name, require

Rule = Callable[..., Value | None]
_RULES: dict[object, Rule] = {}  # By the operator's name, or by one of our own functions.
NORMS = ("batch_norm", _idioms.frozen_norm, _sync.batch_norm)
# These open a region of their own even while another is open.
ANCHORS = ("conv2d", "conv_transpose2d", *NORMS)
# These move no data, or none that the network would.
VIEWS = (
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "contiguous"),
    *("chunk", "split", "narrow", "getitem"),
)


def rule_key(node: fx.Node) -> object:
    return operator_name(node) or (node.target if node.op == "call_function" else None)


def translate(draft: Draft, node: fx.Node) -> Value | None:
    """None for a node whose result is no tensor, such as a split's tuple."""
    rule = _RULES.get(rule_key(node))
    if rule is None:
        raise Refusal("twinfuse lacks its operator")
    options = {name: each for name, each in node.kwargs.items() if name != "inplace"}
    try:
        inspect.signature(rule).bind(draft, *node.args, **options)
    except TypeError:
        raise Refusal("it is called with arguments that twinfuse does not know") from None
    return rule(draft, *node.args, **options)


def _rule(*operators: object) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


def _pair(argument: Any) -> tuple[int, int]:
    value = constant(argument)
    return (int(value[0]), int(value[-1])) if isinstance(value, tuple) else (int(value), int(value))


def _given(*nodes: Any) -> list[Any]:
    return [each for each in nodes if each is not None]


def _image(d: Draft, node: Any, narrows: bool = False) -> Value:
    require(isinstance(example(node), Tensor) and example(node).dim() == 4, "its input is not [N, C, H, W]")
    return d.value(node, narrows)


def _rows(d: Draft, node: Any, narrows: bool = False) -> Value:
    require(example(node).dim() == 2, "its input is not [N, C]")
    return d.value(node, narrows)


# Convolutions and norms.


def _window(weight: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    (r, s), (down, across) = constant(example(weight).shape[2:]), _pair(dilation)
    if isinstance(padding, str):
        rows, columns = (down * (r - 1), across * (s - 1)) if padding == "same" else (0, 0)
        padding = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
    else:
        padding = _pair(padding)
    sizes = {"r": r, "s": s, "stride": _pair(stride), "pad": padding, "dilation": (down, across)}
    return sizes | {"groups": constant(groups)}


@_rule("conv2d")
def _conv(
    d: Draft,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Value:
    x, window = _image(d, input, narrows=True), _window(weight, stride, padding, dilation, groups)
    return d.add("conv", [x], _given(weight, bias), k=d.result.shape[1], **window, bias=bias is not None)


@_rule("conv_transpose2d")
def _conv_transpose(
    d: Draft,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Value:
    x, window = _image(d, input, narrows=True), _window(weight, stride, padding, dilation, groups)
    window |= {"bias": bias is not None, "output_pad": _pair(output_padding)}
    return d.add("convtranspose", [x], _given(weight, bias), k=d.result.shape[1], **window)


@_rule("linear")
def _linear(d: Draft, input: Any, weight: Any, bias: Any = None) -> Value:
    require(example(weight).dim() == 2, "its weight is no matrix")
    x = _rows(d, input, narrows=True)
    return d.add("linear", [x], _given(weight, bias), k=d.result.shape[1], bias=bias is not None)


@_rule(_sync.batch_norm)
def _any_norm(
    d: Draft,
    input: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    momentum: Any,
    eps: Any,
    group: str | None,
    training: bool = True,
) -> Value:
    x, statistics = d.value(input), _given(mean, variance)
    require((weight is None) == (bias is None), "it has a weight or a bias, but not both")
    learned = any(example(each).requires_grad for each in statistics)
    require(not learned, "its running statistics require a gradient")
    used = (each for value in d.computed() if value.kind == "batchnorm" for each in value.parameters)
    require(set(statistics).isdisjoint(used), "one plan cannot use the same statistics twice")
    require(not training or d.groups <= {group}, "its neighbours share their statistics with other ranks")
    # The library would leave the bias out of the sums, and a rank that runs in PyTorch would not.
    require(group is None or not (x.kind == "bias" or "bias=1" in x.keys), "it follows a bias")
    # Ranks must exchange in one order, and the library goes back through parallel branches unlike autograd.
    earlier = [each for each in d.computed() if each.kind == "batchnorm" and "momentum" in each.keys]
    require(
        group is None or not earlier or x.depends_on(earlier[-1]), "it lies beside another synchronized norm"
    )
    options: dict[str, Any] = {
        "eps": float(constant(eps)),
        "affine": weight is not None,
        "running": bool(statistics),
    }
    options |= {"momentum": float(constant(momentum))} if training else {"mode": "frozen"}
    value = d.add("batchnorm", [x], _given(weight, bias) + statistics, **options)
    value.updates = training and bool(statistics)
    if training:
        d.groups.add(group)
    return value


@_rule("batch_norm")
def _batch_norm(
    d: Draft,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Value | None:
    return _any_norm(
        d, input, running_mean, running_var, weight, bias, momentum, eps, None, constant(training)
    )


@_rule(_idioms.frozen_norm)
def _frozen_norm(
    d: Draft, x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: Any
) -> Value | None:
    return _any_norm(d, x, mean, variance, weight, bias, 0, eps, None, training=False)


@_rule("layer_norm")
def _layer_norm(
    d: Draft, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    require(len(constant(normalized_shape)) == 1 and weight and bias, "it is not over channels, with weights")
    return d.add("layernorm", [_rows(d, input)], [weight, bias], eps=float(constant(eps)))


# Activations.


def _activation(name: str) -> Rule:
    return lambda d, input, inplace=False: d.add("activation", [d.value(input)], act=name)


_RULES |= {
    each: _activation(each)
    for each in ("relu", "relu6", "silu", "hardswish", "hardsigmoid", "sigmoid", "mish")
}


@_rule("hardtanh")
def _hardtanh(d: Draft, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: Any = False) -> Value:
    require(constant((min_val, max_val)) == (0, 6), "its limits are not those of a ReLU6")
    return d.add("activation", [d.value(input)], act="relu6")


@_rule("leaky_relu")
def _leaky_relu(d: Draft, input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Value:
    return d.add("activation", [d.value(input)], act="leaky_relu", slope=float(constant(negative_slope)))


@_rule("gelu")
def _gelu(d: Draft, input: Any, approximate: str = "none") -> Value:
    return d.add("activation", [d.value(input)], act="gelu_tanh" if approximate == "tanh" else "gelu")


# Sums and products.


def _is_for_each_channel(d: Draft, node: Any) -> bool:
    """An operand from outside, of the shape [C, 1, 1] or [1, C, 1, 1]; or [C] beside [N, C]."""
    tensor = example(node)
    if not isinstance(tensor, Tensor) or d.find(node) is not None:
        return False
    wanted = (d.result.shape[1], *[1] * (d.result.dim() - 2))
    return bool(tensor.shape == wanted or (tensor.shape == (1, *wanted) and d.result.shape[0] != 1))


def _full_operand_first(d: Draft, one: Any, other: Any) -> tuple[Value, Any]:
    """Of two that are as large as the result, the network's own comes first."""
    require(isinstance(d.result, Tensor), "it has no tensor")

    def is_full(node: Any) -> bool:
        tensor, value = example(node), d.find(node)
        fits = isinstance(tensor, Tensor) and tensor.shape == d.result.shape
        return fits and (d.x is None or (value is not None and value.shape == shape_of(tensor)))

    require(is_full(one) or is_full(other), "neither operand is a value of the result's size")
    return (d.value(one), other) if is_full(one) else (d.value(other), one)


def _channel_parameter(d: Draft, node: Any, x: Value) -> Any:
    """None for an operand that varies otherwise."""
    if not isinstance(example(node), Tensor):
        require(not isinstance(node, complex) and node not in d.members, "its number is complex, or a size")
        return Constant(x.shape[1], node)
    return node if _is_for_each_channel(d, node) else None


@_rule("add")
def _add(d: Draft, input: Any, other: Any, *, alpha: Any = 1) -> Value:
    x, rest = _full_operand_first(d, input, other)
    alpha = float(constant(alpha))
    if (parameter := _channel_parameter(d, rest, x)) is not None:
        require(alpha == 1, "it scales its operand")
        return d.add("bias", [x], [parameter])
    require(example(rest).shape == d.result.shape, "it broadcasts an operand")
    pair = [x, d.beside(rest, x)]
    return d.add("add", pair if rest is other else pair[::-1], alpha=alpha)


@_rule("mul")
def _multiply(d: Draft, input: Any, other: Any) -> Value:
    x, rest = _full_operand_first(d, input, other)
    if (parameter := _channel_parameter(d, rest, x)) is not None:
        return d.add("scale", [x], [parameter])
    require(example(rest).dim() == d.result.dim(), "it broadcasts an operand")
    factor = d.beside(rest, x, exact=False)
    fits = factor.shape == x.shape or (factor.is_pixel() and factor.shape[0] == x.shape[0])
    require(fits, "its factor varies over pixels, but not over channels")
    return d.add("multiply", [x, factor])


@_rule("div", "truediv")
def _divide(d: Draft, input: Any, other: Any) -> Value | None:
    require(constant(other) != 0, "it divides by zero")
    return _multiply(d, input, 1 / constant(other))


# Pooling and resizing.


def _pool(kernel: Any, stride: Any, padding: Any, ceil_mode: Any) -> dict[str, Any]:
    (r, s), stride = _pair(kernel), _pair(constant(stride) or kernel)
    return {"r": r, "s": s, "stride": stride, "pad": _pair(padding), "ceil": bool(constant(ceil_mode))}


@_rule("max_pool2d")
def _max_pool(
    d: Draft,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> Value:
    require(not return_indices, "it returns its indices")
    window = _pool(kernel_size, stride, padding, ceil_mode)
    return d.add("maxpool", [_image(d, input)], **window, dilation=_pair(dilation))


@_rule("avg_pool2d")
def _average_pool(
    d: Draft,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    divisor_override: Any = None,
) -> Value:
    window = _pool(kernel_size, stride, padding, ceil_mode)
    if divisor_override is not None:
        window["divisor"] = constant(divisor_override)
    return d.add("meanpool", [_image(d, input)], **window, count_pad=bool(count_include_pad))


@_rule("adaptive_avg_pool2d")
def _global_pool(d: Draft, input: Any, output_size: Any) -> Value:
    require(example(output_size) in (1, (1, 1), [1, 1]), "it pools to more than one pixel")
    return d.add("avgpool", [_image(d, input)])


@_rule("mean")
def _mean(d: Draft, input: Any, dim: Any = None, keepdim: Any = False) -> Value | None:
    axes = constant(dim)
    require(isinstance(axes, tuple) and sorted(axis % 4 for axis in axes) == [2, 3], "it is not over pixels")
    return _global_pool(d, input, 1)


@_rule("interpolate")
def _interpolate(
    d: Draft,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: Any = False,
) -> Value:
    require(mode in ("nearest", "bilinear") and not antialias, "it is neither plain nearest nor bilinear")
    x, sides = _image(d, input), d.result.shape[2:]
    options: dict[str, Any] = {"method": mode, "corners": bool(align_corners)}
    if size is None:
        factors = constant(scale_factor)
        factors = factors if isinstance(factors, tuple) else (factors, factors)
        require(all(each == int(each) >= 1 for each in factors), "its factor is not a whole number")
        return d.add("upsample", [x], **options, scale=_pair(factors))
    if all(isinstance(side, int) for side in sides):
        return d.add("upsample", [x], **options, size=tuple(sides))
    value = d.add("upsample", [x], **options)
    # Comparing the symbols' text adds no guard.
    known = [each for each in (d.x, *d.computed()) if each and str(each.shape[2:]) == str(tuple(sides))]
    require(known, "its size is that of no earlier value")
    value.like = known[0]
    return value


@_rule("pad")
def _pad(d: Draft, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    require(mode == "constant" and not constant(value), "it pads with other values than zeros")
    sides = example(pad)
    fixed = all(isinstance(each, int) for each in sides)
    require(fixed and len(sides) == 4, "it does not pad height and width by constants")
    left, right, top, bottom = sides
    return d.add("pad", [_image(d, input)], pad=(top, bottom, left, right))


# Channels, and views.


def _require_channels(node: Any, dim: Any) -> None:
    require(constant(dim) % example(node).dim() == 1, "it is not along the channels")


@_rule("cat", "concat", "concatenate")
def _concat(d: Draft, tensors: Any, dim: Any = 0) -> Value:
    require(isinstance(tensors, (list, tuple)), "its list is computed")
    _require_channels(tensors[0], dim)
    require(all(example(each).dim() == d.result.dim() for each in tensors), "one of its parts is empty")
    known = d.value(next((each for each in tensors if d.find(each)), tensors[0]))
    return d.add("concat", [d.beside(each, known) for each in tensors])


@_rule(_idioms.shuffle_channels)
def _shuffle(d: Draft, x: Any, groups: Any) -> Value:
    return d.add("shuffle", [d.value(x)], groups=groups)


def _slice(d: Draft, whole: Any, first: int) -> Value:
    return d.add("slice", [d.value(whole)], first=first, k=d.result.shape[1])


@_rule("chunk", "split")
def _split(d: Draft, tensor: Any, split_size_or_sections: Any, dim: Any = 0) -> None:
    d.value(tensor)
    _require_channels(tensor, dim)


@_rule("narrow")
def _narrow(d: Draft, input: Any, dim: Any, start: Any, length: Any) -> Value:
    _require_channels(input, dim)
    return _slice(d, input, constant(start) % example(input).shape[1])


@_rule("getitem")
def _index(d: Draft, whole: Any, index: Any) -> Value | None:
    if operator_name(whole) in ("chunk", "split"):
        require(isinstance(index, int), "it takes several parts")
        return _slice(
            d, whole.all_input_nodes[0], sum(constant(each.shape[1]) for each in example(whole)[:index])
        )
    require(isinstance(example(whole), Tensor) and isinstance(index, tuple), "it is no slice of channels")
    if all(each in (None, ..., slice(None)) for each in index):
        return _reshape(d, whole)
    only_channels = len(index) > 1 and all(each == slice(None) for each in (index[0], *index[2:]))
    require(only_channels and isinstance(index[1], slice), "it is no slice of channels")
    first, _, step = slice(*constant([index[1].start, None, index[1].step])).indices(example(whole).shape[1])
    require(step == 1, "it skips channels")
    return _slice(d, whole, first)


@_rule("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "expand", "expand_as")
def _reshape(d: Draft, input: Any, *_: Any, **__: Any) -> Value:
    """Among [N, C], [N, C, 1] and [N, C, 1, 1], from those to any size, or to the same shape."""
    before, after, value = example(input), d.result, d.find(input)
    if value is None:
        raise Refusal("its input comes from elsewhere")
    require(
        after.dtype == before.dtype and after.shape[:2] == before.shape[:2], "it mixes channels and pixels"
    )
    require(after.shape == before.shape or value.is_pixel(), "it mixes height and width")
    return value
