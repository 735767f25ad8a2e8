"""What became of each norm of a model, for the report."""

import weakref
from dataclasses import dataclass

from torch import nn

from twinfuse._handles import logger

_MOST_LOGGED = 1000


@dataclass
class Fate:
    fused_with: str = ""  # Empty if no region has it.
    why_not: str = ""
    refused: bool = False  # At one of the places that call it, whatever happens at the others.


class Ledger:
    def __init__(self, by_path: bool) -> None:
        """By path, a fate outlives a swap of the module, as when Lightning undoes its SyncBatchNorms."""
        self.has_run = False
        self.fallbacks: dict[str, str] = {}  # By path, why a call ran in PyTorch.
        self._by_path: dict[str, Fate] | None = {} if by_path else None
        self._by_module: weakref.WeakKeyDictionary[nn.Module, Fate] = weakref.WeakKeyDictionary()
        self._logged: set[str] = set()

    def fate(self, module: nn.Module, path: str) -> Fate:
        if self._by_path is None:
            return self._by_module.setdefault(module, Fate())
        return self._by_path.setdefault(path, Fate())

    def fuse(self, module: nn.Module, path: str, description: str) -> Fate:
        self.has_run = True
        fate = self.fate(module, path)
        if fate.refused:
            self.note_fallback(path, fate.why_not)
        fate.fused_with, fate.why_not, fate.refused = description, "", False
        return fate

    def refuse(self, module: nn.Module, path: str, reason: str) -> None:
        """A graph leaves it to PyTorch."""
        self.note_call_in_pytorch(module, path, reason)
        self.fate(module, path).refused = not self.fate(module, path).fused_with

    def note_call_in_pytorch(self, module: nn.Module, path: str, reason: str) -> None:
        self.has_run = True
        if (fate := self.fate(module, path)).fused_with:
            self.note_fallback(path, reason)
        else:
            fate.why_not = reason

    def note_fallback(self, path: str, reason: str) -> None:
        """Logs each reason once, since one cause often strikes every norm."""
        self.fallbacks[path] = reason
        if reason not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add(reason)
            logger.warning("%s ran in PyTorch, unfused: %s.", path or "The model", reason)
