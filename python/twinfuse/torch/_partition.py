"""Cuts the largest regions that twinfuse runs out of an FX graph, in one pass over its nodes.

One region is open at a time. A node that has nothing to do with it, such as drawing a drop path's mask,
runs before it. Any other node that it cannot take closes it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from twinfuse._handles import logger
from twinfuse.torch import _idioms, _private, _rules, _sync
from twinfuse.torch._draft import Draft, Value
from twinfuse.torch._nodes import Refusal, example, is_size, operands, require, spelling, storage, written
from twinfuse.torch._outline import Outline
from twinfuse.torch._owners import Owners

# With several ranks, backward hands over its gradients in about so many parts, to be exchanged meanwhile.
GRADIENT_PARTS = 4
# After these, a tensor's example no longer says what it was before.
_RESHAPE_IN_PLACE = (
    "squeeze_",
    "unsqueeze_",
    "transpose_",
    "swapaxes_",
    "t_",
    "resize_",
    "as_strided_",
    "set_",
    "detach_",
)

Replace = Callable[[Outline], None]


def _trained_elements(nodes: list[fx.Node]) -> int:
    tensors = (example(node) for node in nodes if isinstance(node, fx.Node) and node.op == "placeholder")
    return sum(
        each.numel() for each in tensors if isinstance(each, torch.nn.Parameter) and each.requires_grad
    )


def _outputs_reached(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each node, a bit for each result of the graph that depends on it and has a gradient."""
    results = [
        each for each in graph.output_node().all_input_nodes if getattr(example(each), "requires_grad", False)
    ]
    reached = dict.fromkeys(graph.nodes, 0) | {node: 1 << place for place, node in enumerate(results)}
    for node in reversed(graph.nodes):
        for each in node.all_input_nodes:
            reached[each] |= reached[node]
    return reached


class _Partitioner:
    def __init__(self, graph: fx.Graph, owners: Owners, replace: Replace) -> None:
        self._owners, self._replace = owners, replace
        self._nodes = list(graph.nodes)
        self._last_write = {storage(each): node for node in self._nodes for each in written(node)}
        self._order = {node: place for place, node in enumerate(self._nodes)}
        self._reshaped = {storage(operands(n)[0]) for n in self._nodes if spelling(n) in _RESHAPE_IN_PLACE}
        self._part = _trained_elements(self._nodes) / GRADIENT_PARTS if _sync.ranks() > 1 else 0
        self._reached = _outputs_reached(graph)
        self._returned = {id(example(each)) for each in graph.output_node().all_input_nodes}
        self._draft = Draft()

    def run(self) -> None:
        for node in self._nodes:
            if node.op in ("placeholder", "get_attr"):
                continue
            if any(map(self._draft.has, node.all_input_nodes)):
                reason = "it starts another part" if self._ends_region(node) else self._try_to_take(node)
                if not reason:
                    continue
                if node.op != "output":
                    owner = self._owners.of(node)
                    logger.info(
                        "A region ends at %s in '%s': %s.", node.name, owner.path if owner else "", reason
                    )
            elif self._draft.members and self._can_run_first(node):
                continue
            self._close()
            if reason := self._try_to_take(node):
                self._draft = Draft()
                self._note(node, reason)

    def _can_run_first(self, node: fx.Node) -> bool:
        if _rules.rule_key(node) in _rules.ANCHORS or node.op == "output":
            return False
        # Whatever has no result may change a mode, as of autocast.
        has_result = isinstance(example(node), Tensor) or is_size(node) or _private.is_remark(node)
        read = {storage(each) for each in operands(node)}
        changed = {storage(each) for each in written(node)} if spelling(node) else read
        return (
            has_result
            and self._draft.storages.isdisjoint(changed)
            and (read.isdisjoint(self._draft.storages) or read.isdisjoint(self._draft.changed()))
        )

    def _ends_region(self, node: fx.Node) -> bool:
        """Although the node may fit."""
        if _rules.rule_key(node) not in _rules.ANCHORS:
            return False
        values = self._draft.computed()
        if not any(each.kind == "batchnorm" for each in values):
            return False
        # What needs no gradient runs apart, and so saves nothing.
        if example(node).requires_grad and not any(example(each.node).requires_grad for each in values):
            return True
        if not self._part or _rules.rule_key(node) in _rules.NORMS:
            return False
        parts = _trained_elements([each for value in values for each in value.parameters]) / self._part
        return parts >= 2 or (parts >= 1 and self._is_between_blocks(node))

    def _is_between_blocks(self, node: fx.Node) -> bool:
        members = self._draft.members
        others = (each for each in members if example(each) is not example(node.all_input_nodes[0]))
        return all(user in members for each in others for user in each.users)

    def _try_to_take(self, node: fx.Node) -> str:
        """The reason if it cannot."""
        try:
            self._take(node)
        except Refusal as refusal:
            return str(refusal)
        except GuardOnDataDependentSymNode:
            return "a size of its input depends on data"
        return ""

    def _take(self, node: fx.Node) -> None:
        draft, owner = self._draft, self._owners.of(node)
        draft.begin(node)
        if is_size(node) and any(each in draft.members for each in node.all_input_nodes):
            require(spelling(node) != "item", "it reads a value")
            return draft.commit(node, None, is_view=True)
        if owner is not None:
            require(owner.session is not None, "fuse() was not asked to take it")
            sessions = {each.owner.session for each in draft.computed() if each.owner}
            require(sessions <= {owner.session}, "another call of fuse() has taken its neighbours")
        is_view = _rules.rule_key(node) in _rules.VIEWS
        self._require_same_memory(node, is_view)
        value = _rules.translate(draft, node)
        if value is not None and not is_view:
            self._require_same_type(node, value)
            self._require_same_gradients(node, value)
            value.owner = owner
        draft.commit(node, value, is_view)

    def _is_written_later(self, tensor: Tensor, node: fx.Node) -> bool:
        writer = self._last_write.get(storage(tensor))
        return writer is not None and self._order[writer] > self._order[node]

    def _require_same_memory(self, node: fx.Node, is_view: bool) -> None:
        """The network's values share no memory, and never change."""
        tensors = [each for each in (example(node), *operands(node)) if isinstance(each, Tensor)]
        require(
            self._reshaped.isdisjoint(map(storage, tensors)), "its tensors are reshaped or detached in place"
        )
        for each in written(node):
            target = self._draft.find(each)
            require(target is not None and target.kind != "input", "it changes its input in place")
        if is_view:
            base = node.all_input_nodes[0]
            require(self._draft.has(base), "its input comes from elsewhere")
            later = any(self._is_written_later(each, node) for each in tensors)
            require(not later or example(node) is example(base), "its memory is changed later")

    def _require_same_type(self, node: fx.Node, value: Value) -> None:
        """Autocast widens what follows a frozen norm or a resizing. The network keeps that narrow."""
        draft, dtype = self._draft, example(node).dtype
        if dtype == draft.dtype:
            return
        require(draft.dtype.itemsize == 2 and dtype == torch.float32, "it computes in another type")
        rounded = any(each.kind == "input" and example(each.node).dtype == dtype for each in value.inputs)
        frozen = any(each.node and each.node.target is _idioms.frozen_norm for each in draft.computed())
        require(frozen or not rounded, "it needs its input in a wider type than the convolution before it")

    def _require_same_gradients(self, node: fx.Node, value: Value) -> None:
        """A region is one node of autograd's graph. That must not show in what the caller can do."""
        draft, changed = self._draft, written(node)
        for each in operands(node):
            source = draft.find(each)
            if source is None or source.kind == "input" or any(each is other for other in changed):
                continue
            final = id(each) in self._returned and not self._is_written_later(each, node)
            require(
                not (final and each.requires_grad), "it reads a result, whose gradient the caller may ask for"
            )
        if value.kind in ("activation", "multiply", "scale") and value.keys != "act=relu" and not changed:
            later = any(self._is_written_later(each, node) for each in operands(node))
            require(not later, "its backward pass would need an operand that is changed later")
        if (
            value.keys == "act=sigmoid"
        ):  # PyTorch keeps its output instead, so the caller may change the input.
            require(value.inputs[0].kind != "input", "its backward pass would need its input")
        if draft.members and self._reached[node] and all(each.kind == "input" for each in value.inputs):
            shared = any(self._reached.get(each, 0) & self._reached[node] for each in draft.members)
            require(shared, "it leads to other results, which may have a backward pass of their own")

    def _note(self, node: fx.Node, reason: str) -> None:
        owner = self._owners.of(node)
        if _rules.rule_key(node) in _rules.NORMS and owner is not None and owner.session is not None:
            owner.session.ledger.refuse(owner.module, owner.path, reason)

    def _close(self) -> None:
        draft, self._draft = self._draft, Draft()
        values = draft.computed()
        norms = [each.owner for each in values if each.kind == "batchnorm" and each.owner]
        modules = {each.owner.module if each.owner else None for each in values}
        layers = [
            each
            for each in self._owners.layers
            if None in modules or not modules.isdisjoint(each.module.modules())
        ]
        if not norms and not layers:
            return
        outline = Outline(draft, (norms or layers)[0], layers)
        try:
            self._replace(outline)
        except Refusal as refusal:
            for each in values:
                self._note(each.node, str(refusal))  # type: ignore[arg-type]


def partition(module: fx.GraphModule, owners: Owners, replace: Replace) -> None:
    """`replace` puts a call in the place of a region's nodes, or raises Refusal."""
    for node in module.graph.nodes:
        if (body := _private.checkpointed_body(module, node)) is not None:
            partition(body, owners, replace)
    _idioms.fold_idioms(module.graph)
    _Partitioner(module.graph, owners, replace).run()
    module.recompile()
