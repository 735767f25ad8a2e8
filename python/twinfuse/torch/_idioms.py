"""Rewrites the ways in which models spell out one operator as several, before regions are cut."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from twinfuse.torch import _private
from twinfuse.torch._nodes import Refusal, constant, example, spelling

_RESHAPES = ("view", "reshape")


def frozen_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    scale = weight * (variance + eps).rsqrt()
    return x * scale.reshape(1, -1, 1, 1) + (bias - mean * scale).reshape(1, -1, 1, 1)


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).contiguous().flatten(1, 2)


class _Match:
    """Collects the nodes of one idiom. Its methods raise LookupError for a node that does not fit."""

    def __init__(self) -> None:
        self.nodes: list[fx.Node] = []

    def take(self, node: Any, *names: str) -> tuple[Any, ...]:
        if spelling(node) not in names or node.kwargs:
            raise LookupError
        if node not in self.nodes:
            self.nodes.append(node)
        return tuple(node.args)

    def reshaped(self, node: Any) -> Any:
        """Looks through a change of shape to [1, C, 1, 1]."""
        if spelling(node) not in _RESHAPES:
            return node
        shape = example(node).shape
        if len(shape) != 4 or shape[1] != shape.numel():
            raise LookupError
        return self.take(node, *_RESHAPES)[0]

    def replace(self, function: Any, *arguments: Any) -> None:
        last, graph = self.nodes[0], self.nodes[0].graph
        if any(user not in self.nodes for node in self.nodes[1:] for user in node.users):
            raise LookupError
        with graph.inserting_after(last):
            replacement = graph.call_function(function, arguments)
        replacement.meta = dict(last.meta)
        last.replace_all_uses_with(replacement)
        for node in sorted(self.nodes, reverse=True):
            graph.erase_node(node)


def _fold_frozen_norm(node: fx.Node) -> None:
    """x * scale + (bias - mean * scale), where scale is weight * rsqrt(variance + eps)."""
    match = _Match()
    product, wide_shift = match.take(node, "add")
    x, wide_scale = match.take(product, "mul")
    scale = match.reshaped(wide_scale)
    weight, root = match.take(scale, "mul")
    variance, eps = match.take(match.take(root, "rsqrt")[0], "add")
    bias, moved = match.take(match.reshaped(wide_shift), "sub")
    mean, same_scale = match.take(moved, "mul")
    tensors = [match.reshaped(each) for each in (mean, variance, weight, bias)]
    values = [example(each) for each in (x, wide_scale, wide_shift, *tensors)]
    if not all(isinstance(each, Tensor) for each in values) or isinstance(example(eps), Tensor):
        raise LookupError
    channels = values[0].shape[1]
    shapes = [(1, channels, 1, 1)] * 2 + [(channels,)] * 4
    if same_scale is scale and values[0].dim() == 4 and [each.shape for each in values[1:]] == shapes:
        match.replace(frozen_norm, x, *tensors, eps)


def _fold_shuffle(node: fx.Node) -> None:
    """[N, C, H, W] to [N, groups, C / groups, H, W], transposed, and back."""
    match = _Match()
    moved = match.take(node, *_RESHAPES)[0]
    if spelling(moved) == "contiguous":
        moved = match.take(moved, "contiguous")[0]
    grouped, *axes = match.take(moved, "transpose", "permute")
    x = match.take(grouped, *_RESHAPES)[0]
    before, middle = example(x).shape, example(grouped).shape
    fits = len(before) == 4 == len(middle) - 1 and (middle[0], *middle[3:]) == (before[0], *before[2:])
    if fits and axes in ([1, 2], [2, 1], [0, 2, 1, 3, 4]) and example(node).shape == before:
        match.replace(shuffle_channels, x, int(middle[1]))


def _is_idle(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, train: Any = True) -> bool:
    return bool(constant(p) == 0 or not constant(training) or not constant(train))


def _drop_idle_dropout(node: fx.Node) -> None:
    """It returns its very input, although its example is a copy."""
    if not node.args or not _is_idle(*node.args, **node.kwargs):
        return
    x, copy = node.all_input_nodes[0], example(node)
    for each in node.graph.nodes:
        if example(each) is copy:
            each.meta["example_value"] = example(x)
    node.replace_all_uses_with(x)
    node.graph.erase_node(node)


def _detach_factory(node: fx.Node) -> None:
    """x.new_empty(shape), as in drop path, needs only the type of x, and so need not wait for it."""
    like = example(node.args[0])
    with node.graph.inserting_before(node):
        stand_in = node.graph.call_function(torch.empty, ((),), {"dtype": like.dtype, "device": like.device})
    stand_in.meta["example_value"] = like.new_empty(())
    node.update_arg(0, stand_in)


def fold_idioms(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        name = spelling(node)
        try:
            if name == "add":
                _fold_frozen_norm(node)
            elif name in _RESHAPES:
                _fold_shuffle(node)
            elif name in ("dropout", "dropout2d"):
                _drop_idle_dropout(node)
            elif name in ("new_empty", "new_zeros", "new_ones", "new_full"):
                _detach_factory(node)
        except (LookupError, Refusal, ValueError):  # The last is for another number of arguments.
            continue


def merge_counters(graph: fx.Graph) -> None:
    """Every norm's `num_batches_tracked.add_(1)` becomes one launch at the start."""
    counters = []
    for node in list(graph.nodes):
        counter = node.args[0] if spelling(node) == "add_" and node.args[1:] == (1,) else None
        if node.users or node.kwargs or not isinstance(counter, fx.Node):
            continue
        if counter.op == "placeholder" and len(counter.users) == 1 and example(counter).dim() == 0:
            counters.append(counter)
            graph.erase_node(node)
    if counters:
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            graph.call_function(_private.add_to_each, (counters, 1))


def _checkpoint(body: Any, *arguments: Any, **options: Any) -> Any:
    """Dynamo passes parameters and buffers too. To checkpoint() they are no inputs, and a buffer changes."""
    state = [
        each
        if isinstance(each, nn.Parameter)
        or (isinstance(each, Tensor) and each.dim() <= 1 and not each.requires_grad)
        else None
        for each in arguments
    ]

    def run(*inputs: Any) -> Any:
        return body.forward(*(a if b is None else b for a, b in zip(inputs, state, strict=True)))

    return checkpoint(
        run, *(a if b is None else None for a, b in zip(arguments, state, strict=True)), **options
    )


def restore_checkpoints(module: fx.GraphModule) -> None:
    """For a graph that runs eagerly."""
    for node in module.graph.nodes:
        body = _private.checkpointed_body(module, node)
        if body is not None and _private.is_only_a_tag(body):
            restore_checkpoints(body)
            node.target = _checkpoint
    module.recompile()
