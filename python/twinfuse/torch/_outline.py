"""A finished region: its job, and how a call takes the place of its nodes in the graph."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from twinfuse._paths import join_path
from twinfuse.torch._draft import Constant, Draft, Value
from twinfuse.torch._job import Input, Job, Output
from twinfuse.torch._ledger import Fate
from twinfuse.torch._memory import is_channels_last
from twinfuse.torch._nodes import example
from twinfuse.torch._owners import Owner

_LONGEST_NAME = 180
_CONVOLUTIONS = ("conv", "convtranspose", "linear")
_WORDS = {"batchnorm": "batch norm", "convtranspose": "transposed conv", "multiply": "product"}


class Outline:
    def __init__(self, draft: Draft, owner: Owner, layers: list[Owner]) -> None:
        """`owner` gives it its session. `layers` are twinfuse's own in it that have no norm."""
        assert draft.x is not None and owner.session is not None
        self._draft, self._owner, self.session = draft, owner, owner.session
        self._layers = layers
        self._names: dict[Value, str] = {draft.x: "x"}  # In the network's order.
        self._taken = {"x", "y", "z", "dx", "dy", "dz"}
        for value in _in_order(draft.x, draft.computed()):
            self._name(value)
        self.values = list(self._names)
        self._inputs = [each for each in self.values if each.kind == "input"]
        self._escaping = [
            node for node in draft.members if any(each not in draft.members for each in node.users)
        ]
        needed = {draft.find(each) for node in self._escaping for each in self._bases(node)}
        # A norm that nothing reads still moves its statistics.
        self._outputs = [each for each in draft.computed() if each in needed or not each.readers]
        self.results = [example(each.node) for each in self._outputs]
        self.job = self._job()

    def _name(self, value: Value) -> None:
        for each in value.inputs:
            each.readers.append(value)
        path = value.owner.path if value.owner else ""
        if value.kind not in (*_CONVOLUTIONS, "batchnorm", "layernorm") or not path:
            path = join_path(path, f"{value.kind}@{len(self._names)}")
        name = re.sub(r"[^\w.@-]|^@|^(?=grad\b|updated\b)", "_", path, flags=re.ASCII)[:_LONGEST_NAME]
        self._names[value] = name if name not in self._taken else f"{name}@{len(self._names)}"
        self._taken.add(self._names[value])

    def _bases(self, node: fx.Node) -> list[fx.Node]:
        """The members that it is, or is a view of."""
        if node not in self._draft.views:
            return [node] if node in self._draft.members else []
        return [base for each in node.all_input_nodes for base in self._bases(each)]

    def _text(self) -> str:
        names, lines = self._names, []
        for value in self.values[1:]:
            reads = f"in={','.join(names[each] for each in value.inputs)}" if value.inputs else ""
            like = f"like={names[value.like]}" if value.like else ""
            lines.append(
                " ".join(filter(None, (value.kind, f"name={names[value]}", reads, like, value.keys)))
            )
        for number, value in enumerate(self._outputs):
            lines.append(f"output in={names[value]}" + (f" name=output@{number}" if number else ""))
        return "; ".join(lines)

    def _job(self) -> Job:
        sources = {value: 1 << place for place, value in enumerate(self._inputs)}
        place, updated = len(self._inputs), []
        for value in self.values:
            count = len(value.parameters)
            sources[value] = sources.get(value, 0) | ((1 << count) - 1) << place
            for each in value.inputs:
                sources[value] |= sources[each]
            place += count
            updated += [place - 2, place - 1] if value.updates else []
        frozen = [each for value in self.values if "mode=frozen" in value.keys for each in value.parameters]
        convolutions, norms = (
            tuple(self._names[each] for each in self.values if each.kind in kinds)
            for kinds in (_CONVOLUTIONS, ("batchnorm",))
        )
        named = (self._names[each] for each in self.values if each.kind in (*_CONVOLUTIONS, "batchnorm"))
        return Job(
            label=next(named, self._owner.path),
            channels=self.values[0].shape[1],
            nodes=self._text(),
            dtype=self._draft.dtype,
            inputs=tuple(
                Input(example(each.node).requires_grad, each.is_read_in_backward()) for each in self._inputs
            ),
            outputs=tuple(
                Output(is_channels_last(result), each.is_read_in_backward(), sources[each])
                for each, result in zip(self._outputs, self.results, strict=True)
            ),
            updated=tuple(updated),
            convolutions=convolutions,
            norms=norms,
            backward=any(each.requires_grad for each in self.results),
            frozen_bn_gradients=any(example(each).requires_grad for each in frozen),
            group=next(iter(self._draft.groups), None),
        )

    def record(self) -> list[Fate]:
        """Enters each norm as fused, with the nodes that it lies between."""
        found = {}
        for value in self.values:
            if value.kind == "batchnorm" and value.owner:
                chain = [each for each in value.inputs if each.kind in _CONVOLUTIONS] + [value]
                while len(chain[-1].readers) == 1 and chain[-1].kind != "activation":
                    if chain[-1].readers[0].kind not in ("add", "multiply", "activation"):
                        break
                    chain.append(chain[-1].readers[0])
                found[value.owner] = " + ".join(map(_word, chain))
        found |= {each: type(each.module).__name__ for each in self._layers}
        return [self.session.ledger.fuse(each.module, each.path, words) for each, words in found.items()]

    def outside(self) -> list[fx.Node]:
        """What the members read of the rest of the graph."""
        members = self._draft.members
        return list({each: None for node in members for each in node.all_input_nodes if each not in members})

    def in_pytorch(self) -> Callable[..., Any]:
        """The members as they were: a function from `outside()` to the outputs."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in self.outside()}
        for node in self._draft.members:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta.clear()
        graph.output([copies[each.node] for each in self._outputs if each.node])
        return fx.GraphModule(nn.Module(), graph).forward

    def replace(self, function: Callable[..., Any], *arguments: Any) -> None:
        """With `function(tensors, *arguments)`, whose outputs have the job's type and 4 dimensions."""
        members = list(self._draft.members)
        graph = members[0].graph
        with graph.inserting_before(members[-1].next):
            tensors = [each.node for each in self._inputs] + [
                self._flat(graph, value, each) for value in self.values for each in value.parameters
            ]
            results = graph.call_function(function, (tensors, *arguments))
            stand_ins = {
                value: self._as_pytorch_has_it(graph, results, place)
                for place, value in enumerate(self._outputs)
            }
            copies: dict[fx.Node, fx.Node] = {}

            def stand_in(node: fx.Node) -> fx.Node:
                if node in self._draft.views:
                    if node not in copies:
                        copies[node] = graph.node_copy(node, stand_in)
                    return copies[node]
                return stand_ins[self._draft.find(node)] if node in self._draft.members else node  # type: ignore[index]

            for node in self._escaping:
                node.replace_all_uses_with(stand_in(node), lambda user: user not in self._draft.members)
        for node in reversed(members):
            graph.erase_node(node)

    def _flat(self, graph: fx.Graph, value: Value, parameter: Any) -> Any:
        if isinstance(parameter, Constant):
            dtype = torch.promote_types(self._draft.dtype, torch.float32)
            options: dict[str, Any] = {"dtype": dtype, "device": self._draft.device}
            return graph.call_function(torch.full, ((parameter.channels,), parameter.number), options)
        if example(parameter).dim() == 1 or value.kind in _CONVOLUTIONS:
            return parameter
        return graph.call_method("flatten", (parameter,))

    def _as_pytorch_has_it(self, graph: fx.Graph, results: fx.Node, place: int) -> fx.Node:
        wanted = self.results[place]
        node = graph.call_function(operator.getitem, (results, place))
        if wanted.dim() == 2:
            node = graph.call_method("flatten", (node, 1))
        if wanted.dtype != self._draft.dtype:
            node = graph.call_function(torch.Tensor.to, (node, wanted.dtype))
        node.meta["example_value"] = wanted
        return node


def _in_order(x: Value, computed: list[Value]) -> list[Value]:
    """All that they depend on but x. A value's slices stand together, which makes them a split."""
    places = {x: 0}

    def visit(value: Value) -> None:
        if value not in places:
            for each in (*value.inputs, value.like or x):
                visit(each)
            places[value] = len(places)

    for value in computed:
        visit(value)
    splits: dict[Value, int] = {}
    for value, place in places.items():
        if value.kind == "slice":
            places[value] = splits.setdefault(value.inputs[0], place)
    return sorted(places, key=places.__getitem__)[1:]


def _word(value: Value) -> str:
    if value.kind == "activation":
        return value.keys.split()[0].removeprefix("act=")
    return _WORDS.get(value.kind, value.kind)
