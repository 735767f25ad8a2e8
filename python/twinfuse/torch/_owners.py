"""Which module, and which call of fuse(), a node of a graph belongs to."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import fx, nn

from twinfuse.torch import _private
from twinfuse.torch._session import Session

# The attributes of each module of a fused model. Pickles hold them by name.
SESSION, PATH = "_twinfuse_session", "_twinfuse_path"


def session_of(module: nn.Module) -> Session | None:
    session: Session | None = vars(module).get(SESSION)
    return session


def path_of(module: nn.Module) -> str:
    return str(vars(module).get(PATH, ""))


class Owner(NamedTuple):
    module: nn.Module
    path: str
    session: Session | None  # None leaves its operators to PyTorch.


class Owners:
    def __init__(self, modules: Sequence[nn.Module], top: nn.Module | None, fallback: Session | None) -> None:
        """`top` owns the traced function itself. `fallback` takes the modules that fuse() has not seen."""
        self._owners: dict[int | None, Owner] = {}
        modules = modules if top is None else [top, *modules]
        for root in modules:
            if id(root) not in self._owners:
                for path, module in root.named_modules():
                    self._owners.setdefault(id(module), _owner(module, path, fallback))
        if top is not None:
            self._owners[None] = self._owners[id(top)]
        # twinfuse's own layers without a norm. Elsewhere a region without one is left to PyTorch.
        self.layers = [
            self._owners[id(each)] for each in modules if getattr(each, "_twinfuse_normless", False)
        ]

    def of(self, node: fx.Node) -> Owner | None:
        return self._owners.get(_private.caller(node))


def _owner(module: nn.Module, path: str, fallback: Session | None) -> Owner:
    session = session_of(module)
    if session is None:
        return Owner(module, path, fallback)
    return Owner(module, path_of(module), session if session.options.selects(path_of(module)) else None)
