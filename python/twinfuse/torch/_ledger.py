"""What became of each norm of a model, for the report."""

import weakref

from torch import nn

from twinfuse._handles import logger


class Ledger:
    def __init__(self) -> None:
        self.fused: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # With what.
        self.left_alone: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()  # Why.
        self.fallbacks: dict[str, str] = {}  # By path, why a call ran in PyTorch.
        self._logged: set[str] = set()

    def fuse(self, descriptions: dict[nn.Module, str]) -> None:
        self.fused.update(descriptions)
        for module in descriptions:
            self.left_alone.pop(module, None)

    def leave_alone(self, module: nn.Module, reason: str) -> None:
        self.fused.pop(module, None)
        self.left_alone[module] = reason

    def note_fallback(self, path: str, reason: str) -> None:
        """Logs each reason once, since one cause often strikes every norm."""
        self.fallbacks[path] = reason
        if reason not in self._logged and len(self._logged) < 1000:
            self._logged.add(reason)
            logger.warning("%s ran in PyTorch, unfused: %s.", path or "The model", reason)
