"""Opens the pickles of version 0.1, whose fused modules had classes of their own."""

from typing import Any

from torch import nn

from twinfuse.torch._forwards import mark
from twinfuse.torch._owners import path_of, session_of


def restore_module(kind: type[nn.Module]) -> nn.Module:
    """Those pickles name this function and its module."""

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = kind
        module.__setstate__(state)  # type: ignore[no-untyped-call]
        if (session := session_of(module)) is not None:
            mark(module, session, path_of(module))

    restoring: type[nn.Module] = type(kind.__name__, (kind,), {"__setstate__": set_state})
    return restoring.__new__(restoring)
