"""Questions about the nodes of a graph from Dynamo, which ran each of them on fake tensors."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from twinfuse.torch import _private

_NAMESPACES = (functional, torch, operator, Tensor, _private.FUNCTIONS)
_ASSIGNMENTS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv")}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Refusal(Exception):
    """twinfuse cannot take a node. The argument is the reason, as a clause."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def example(node: object) -> Any:
    """Its result in the traced call. An in-place operator has the very object that its operand has."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def spelling(node: object) -> str:
    """The name of PyTorch's function or method, or of Python's operator. Empty for anything else."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    if isinstance(node.target, str):
        return node.target
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(each, name, None) is node.target for each in _NAMESPACES) else ""


def operator_name(node: object) -> str:
    """The same for `a + b`, `a += b`, `a.add_(b)` and `torch.add(a, b)`."""
    name = spelling(node)
    return _ASSIGNMENTS.get(name, name.removesuffix("_"))


def operands(node: fx.Node) -> list[Tensor]:
    return [each for each in map(example, node.all_input_nodes) if isinstance(each, Tensor)]


def written(node: fx.Node) -> list[Tensor]:
    """The operands that it changes, or may. Running statistics are not counted."""
    name = spelling(node)
    if node.op not in ("call_method", "call_function"):
        return []
    if not name or "out" in node.kwargs:
        return operands(node) if example(node) is None or "out" in node.kwargs else []
    returns_operand = any(example(node) is each for each in operands(node))
    asked = node.kwargs.get("inplace") or (returns_operand and node.args[-1] is True)
    return operands(node)[:1] if asked or name != operator_name(node) or name == "setitem" else []


def storage(tensor: Tensor) -> object:
    """The same for a tensor and its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def is_size(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, (torch.Size, *_SYMBOLS)) or (
        isinstance(value, tuple) and all(isinstance(each, (int, *_SYMBOLS)) for each in value)
    )


def constant(argument: Any) -> Any:
    """With each symbol's present value. Dynamo then guards it, and traces again if it changes."""
    value = example(argument)
    require(not isinstance(value, Tensor), "one of its options is a tensor; make it a number")
    if isinstance(value, (tuple, list)):
        return tuple(map(constant, value))
    if isinstance(value, _SYMBOLS):
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](value)
    return value
