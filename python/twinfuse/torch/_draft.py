"""A network that grows by one node of an FX graph at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from twinfuse._errors import Error
from twinfuse._handles import Layer
from twinfuse.torch import _private
from twinfuse.torch._memory import DTYPES
from twinfuse.torch._nodes import Refusal, example, operands, require, storage
from twinfuse.torch._owners import Owner

# Their backward passes need none of their inputs.
_FORGETFUL = ("add", "concat", "bias", "pad", "upsample", "shuffle", "meanpool", "avgpool", "slice")


@dataclass(eq=False)
class Value:
    """One value of the network. PyTorch has it as [N, C, H, W], or as [N, C] if H and W are 1."""

    kind: str
    keys: str
    shape: tuple[Any, ...]  # N, C, H, W. All but C may be symbols.
    inputs: Sequence["Value"] = ()
    parameters: Sequence[Any] = ()  # Nodes, or Constants.
    owner: Owner | None = None
    like: "Value | None" = None
    node: fx.Node | None = None  # Where an input comes from, or the member that computed it.
    updates: bool = False  # Its last two parameters.
    readers: list["Value"] = field(default_factory=list)

    def is_pixel(self) -> bool:
        return bool(self.shape[2] == 1 and self.shape[3] == 1)

    def depends_on(self, other: "Value") -> bool:
        seen, waiting = set(), [self]
        while waiting and other not in seen:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                waiting += value.inputs
        return other in seen

    def is_read_in_backward(self) -> bool:
        """Whether that may be so."""
        if self.keys == "act=relu":
            return True
        return any(
            (each.kind not in _FORGETFUL and each.keys != "act=relu")
            or (each.kind in ("slice", "concat") and each.is_read_in_backward())
            for each in self.readers
        )


class Constant(NamedTuple):
    """A parameter with one number in every channel."""

    channels: int
    number: Any  # A node if it may change from call to call.


def shape_of(tensor: Tensor) -> tuple[Any, ...]:
    require(tensor.dim() in (2, 4), f"its input has {tensor.dim()} dimensions, not 4 or 2")
    n, c, h, w = (*tensor.shape, 1, 1)[:4]
    return n, int(c), h, w


class Draft:
    """Its rules may leave values behind when they refuse. Only those that a member leads to count."""

    def __init__(self) -> None:
        self.members: dict[fx.Node, Value | None] = {}
        self.views: set[fx.Node] = set()  # Members that PyTorch repeats if a reader outside needs them.
        self.storages: set[object] = set()  # Of all that the members read and write.
        self.x: Value | None = None
        self.dtype = torch.float32
        self.device = torch.device("cpu")
        self.groups: set[str | None] = set()  # Of its training norms. There is at most one.
        self.result: Any = None  # Of the node that is being taken.
        self._values: dict[int, Value] = {}  # By the identity of the example, as in-place operators leave it.
        self._pending: dict[int, Value] = {}  # Inputs that the node which is being taken would add.

    def find(self, node: Any) -> Value | None:
        key = id(example(node))
        return self._values.get(key) or self._pending.get(key)

    def has(self, node: Any) -> bool:
        return node in self.members or id(example(node)) in self._values

    def computed(self) -> list[Value]:
        return [value for node, value in self.members.items() if value and value.node is node]

    def changed(self) -> set[object]:
        """The storages of its running statistics. Those of its results are reached only through members."""
        return {
            storage(example(each))
            for value in self.computed()
            if value.updates
            for each in value.parameters[-2:]
        }

    def begin(self, node: fx.Node) -> None:
        self.result = example(node)
        self._pending.clear()

    def commit(self, node: fx.Node, value: Value | None, is_view: bool) -> None:
        self._values |= self._pending
        self._pending.clear()
        self.members[node] = value
        self.storages.update(
            storage(each) for each in (self.result, *operands(node)) if isinstance(each, Tensor)
        )
        if is_view:
            self.views.add(node)
        if value is not None:
            self._values[id(example(node))] = value
            if value.node is None and not is_view:
                value.node = node

    def _require_usable(self, tensor: Any, what: str) -> None:
        require(isinstance(tensor, Tensor), f"{what} is not a tensor")
        plain = _private.is_plain_example(tensor)
        require(plain, f"{what} is a tensor subclass, a sparse tensor or a negated view")
        require(tensor.dtype in DTYPES, f"{what} is {tensor.dtype}")
        require(tensor.device.type in ("cpu", "cuda"), f"{what} is on {tensor.device}")
        require(self.x is None or tensor.device == self.device, f"{what} is on another device")

    def value(self, node: Any, narrows: bool = False, exact: bool = True) -> Value:
        """What the network has for the node. A draft's first is x, whose type a product may narrow.

        Unless `exact`, it may be a value for each image and channel that PyTorch has expanded.
        """
        if self.x is None:
            tensor = example(node)
            self._require_usable(tensor, "its input")
            self.dtype, self.device = (self.result if narrows else tensor).dtype, tensor.device
            self.x = self._pending[id(tensor)] = Value("input", "", shape_of(tensor), node=node)
        value = self.find(node)
        if value is None:
            raise Refusal("its input comes from elsewhere")
        require(not exact or value.is_pixel() == _is_pixel(example(node)), "its input is an expanded view")
        require(not narrows or self.result.dtype == self.dtype, "it computes in another type")
        return value

    def beside(self, node: Any, other: Value, exact: bool = True) -> Value:
        """The node's value, or else a further input, of the other's size or of one pixel."""
        if self.find(node) is None:
            tensor = example(node)
            self._require_usable(tensor, "its other operand")
            require(self.dtype in (tensor.dtype, self.result.dtype), "its other operand has a wider type")
            shape = shape_of(tensor)
            require(shape[0] == other.shape[0], "its other operand has another batch size")
            same_size = shape[2:] == other.shape[2:]
            require(same_size or _is_pixel(tensor), "its other operand has another height or width")
            keys = f"c={shape[1]} gradient={int(tensor.requires_grad)}" + ("" if same_size else " size=1")
            like = other if same_size else None
            self._pending[id(tensor)] = Value("input", keys, shape, like=like, node=node)
        return self.value(node, exact=exact)

    def add(
        self,
        kind: str,
        inputs: Sequence[Value],
        parameters: Sequence[Any] = (),
        **options: Any,
    ) -> Value:
        """Options are the keys of the node's text."""
        nodes = [each for each in parameters if isinstance(each, fx.Node)]
        for each in nodes:
            require(each not in self.members, "its weights are computed from the network's own values")
            self._require_usable(example(each), "one of its parameters")
        keys = " ".join(f"{key}={_text(option)}" for key, option in options.items())
        if len(inputs) == 1 and "method" not in options:
            _validate(f"{kind} name=node {keys}", inputs[0].shape[1])
        return Value(kind, keys, shape_of(self.result), inputs, parameters)


def _is_pixel(tensor: Tensor) -> bool:
    return all(side == 1 for side in tensor.shape[2:])


def _text(option: Any) -> str:
    if isinstance(option, tuple):
        return ",".join(map(_text, option))
    return (
        repr(option) if isinstance(option, float) else option if isinstance(option, str) else str(int(option))
    )


def _validate(node: str, channels: int) -> None:
    try:
        Layer(channels, [node])
    except Error as error:
        raise Refusal(f"the library refuses it: {str(error).split(': ', 1)[-1].rstrip('.')}") from None
