"""The ways in which a graph of Dynamo's reaches the partitioner."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from twinfuse.torch import _compiled, _idioms, _private, _region
from twinfuse.torch._outline import Outline
from twinfuse.torch._owners import Owners
from twinfuse.torch._partition import partition
from twinfuse.torch._session import DEFAULT_SESSION


class EagerBackend:
    """For fuse(): the regions, and PyTorch's own operators between them.

    Dynamo keeps a graph for one backend, so each module has its own, and no other module's paths.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.graphs = 0  # That it has been given.

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.graphs += 1
        _idioms.merge_counters(graph.graph)
        partition(graph, Owners(_private.traced_modules(), self._module(), None), _region.replace)
        _idioms.restore_checkpoints(graph)
        return graph.forward


def backend(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Any = None
) -> Any:
    """`torch.compile(model, backend="twinfuse")`: the regions, and Inductor for the rest."""
    partition(graph, Owners(_private.traced_modules(), None, DEFAULT_SESSION), _replacer())
    return _private.inductor(mode, options)(graph, inputs)


def _replacer() -> Callable[[Outline], None]:
    return functools.partial(_compiled.replace, recorded=_private.inductor_records_cuda_graphs(backend))


def _after_partitioning(compiler: _private.Compiler, starts_graph: bool) -> _private.Compiler:
    replace = _replacer()

    def partition_first(graph: fx.GraphModule, *arguments: Any, **options: Any) -> Any:
        modules = _private.traced_modules()
        partition(graph, Owners(modules, modules[0] if starts_graph else None, None), replace)
        return compiler(graph, *arguments, **options)

    return partition_first


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def announce(token: str, path: str, starts_graph: bool = False) -> bool:
    """Runs while Dynamo traces a fused module. Returns whether that is for fuse() itself.

    Someone else's backend gets the graph with our regions in it. The arguments tie it to this module.
    """
    if isinstance(_private.backend_in_use(), EagerBackend):
        return True
    _private.wrap_compiler(lambda compiler: _after_partitioning(compiler, starts_graph))
    return False
