"""Captures one method of one module with Dynamo, as whole as it can, and runs it."""

import functools
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from twinfuse.torch import _private
from twinfuse.torch._backends import EagerBackend
from twinfuse.torch._mixed_types import MixedTypes, has_mixed_types

Method = Callable[..., Any]

_MOST_CAPTURES_IN_A_ROW = 6  # New sizes and modes settle sooner.
_RESTLESS = (
    "the forward around it has to be captured again and again; TORCH_LOGS=recompiles shows what changes"
)

_serial_numbers = itertools.count()


class _Circumstance(threading.local):
    reason = ""  # Why the norms that this thread calls now run in PyTorch.


circumstance = _Circumstance()


def run_because(reason: str, method: Method, /, *arguments: Any, **options: Any) -> Any:
    before, circumstance.reason = circumstance.reason, reason
    try:
        return method(*arguments, **options)
    finally:
        circumstance.reason = before


def _is_sequential(method: Any) -> bool:
    """Whether it is PyTorch's own Sequential.forward, and no patch that has taken on its name."""
    return (
        getattr(method, "__globals__", None) is vars(nn.modules.container) and method is nn.Sequential.forward
    )


@functools.cache
def _unrolled(count: int) -> Any:
    """Sequential.forward without its loop, in which Dynamo could not go on after a graph break."""
    names = [f"child{number}" for number in range(count)]
    lines = [f"[{', '.join(names)}] = self", *(f"input = {name}(input)" for name in names), "return input"]
    scope: dict[str, Any] = {"__name__": __name__}
    exec("def forward(self, input):\n  " + "\n  ".join(lines), scope)
    return scope["forward"]


def traceable(module: nn.Module, method: Method) -> Method:
    return _unrolled(len(_private.children(module))) if _is_sequential(method) else method


def own_copy(method: Any) -> Method:
    """Dynamo counts and caches its graphs by code object, which all modules of a class would share."""
    if not isinstance(method, types.FunctionType):
        return method  # type: ignore[no-any-return]
    code = method.__code__.replace(co_name=f"{method.__name__}_{next(_serial_numbers)}")
    copy = types.FunctionType(code, method.__globals__, None, method.__defaults__, method.__closure__)
    copy.__kwdefaults__ = method.__kwdefaults__
    return copy


def _calling(method: Method) -> Method:
    """Dynamo would wrap a method that PyTorch has decorated in code that all such methods share."""

    def forward(*arguments: Any, **options: Any) -> Any:
        return method(*arguments, **options)

    return forward


def _why_not(error: Exception) -> str:
    if "Limit" in type(error).__name__:
        return _RESTLESS
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"Dynamo cannot capture the forward around it ({first_line}); TORCH_LOGS=graph_breaks shows where"


class Capture:
    """First as one graph. If that fails, a module with norms of its own is captured in pieces.

    Any other simply runs, and its children are captured one by one. That keeps Dynamo out of code that has
    nothing to fuse, such as a detector's handling of boxes.
    """

    def __init__(self, module: nn.Module, method: Method) -> None:
        self._method = method
        self._traced = traceable(module, method)
        self._backend = EagerBackend(module)
        self._whole: Method | None = self._compiled(_calling(method), fullgraph=True)
        self._otherwise: Method = method
        self._reason = ""
        self._captures_in_a_row = 0

    def _compiled(self, method: Method, fullgraph: bool) -> Method:
        return torch.compile(own_copy(method), backend=self._backend, fullgraph=fullgraph)

    def __call__(self, module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        graphs = self._backend.graphs
        result = self._run(module, arguments, options)
        self._captures_in_a_row = self._captures_in_a_row + 1 if self._backend.graphs > graphs else 0
        if self._captures_in_a_row >= _MOST_CAPTURES_IN_A_ROW:
            self._otherwise, self._reason, self._whole = self._method, _RESTLESS, None
        return result

    def _run(self, module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._whole is None:
            return run_because(self._reason, self._otherwise, module, *arguments, **options)
        try:
            with _private.capture_settings():
                return self._whole(module, *arguments, **options)
        except Exception as error:
            if not _private.arose_in_tracing(error):
                raise
            reason = _why_not(error)
        otherwise = self._next_best(module, arguments)
        # If this raises too, the call was at fault, and the next one starts afresh.
        result = run_because(reason, otherwise, module, *arguments, **options)
        self._otherwise, self._reason, self._whole = otherwise, reason, None
        return result

    def _next_best(self, module: nn.Module, arguments: tuple[Any, ...]) -> Method:
        mixed = has_mixed_types(module, arguments)
        owns_norms = any(
            each is not None and _private.has_statistics(each) for each in _private.children(module)
        )
        if not (mixed or owns_norms or self._traced is not self._method):
            return self._method
        pieces = self._compiled(self._traced, fullgraph=False)

        def in_pieces(*arguments: Any, **options: Any) -> Any:
            with _private.capture_settings(), _private.lenient_capture():
                if not mixed:
                    return pieces(*arguments, **options)
                with MixedTypes():
                    return pieces(*arguments, **options)

        return in_pieces
