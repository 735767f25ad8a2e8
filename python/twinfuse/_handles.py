"""Owners of the C interface's contexts, layers and plans."""

import contextlib
import ctypes
import json
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from twinfuse import _abi
from twinfuse._abi import library

logger = logging.getLogger("twinfuse")

# Each plan lands in the holes that tuning and checks leave in the heap, and would keep their pages in use.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int)


class Allocator(Protocol):
    def allocate(self, size: int) -> int | None: ...
    def release(self, address: int) -> None: ...


@contextlib.contextmanager
def calling_back() -> Iterator[None]:
    """Holds Ctrl-C back. Inside a callback, ctypes would drop it and return a stray value to the library."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, None)


def _made(create: Callable[..., int], *arguments: object) -> ctypes.c_void_p:
    result = ctypes.c_void_p()
    create(*arguments, ctypes.byref(result))
    return result


def _text(describe: Callable[..., int], *arguments: object) -> str:
    text = _made(describe, *arguments)
    try:
        return ctypes.string_at(text).decode(errors="replace")
    finally:
        library.twinfuse_free_text(text)


class _Handle:
    def __init__(self, handle: ctypes.c_void_p, destroy: Callable[..., None], needs: object = None) -> None:
        """Keeps `needs` until the handle is destroyed."""
        self.handle = handle
        # At exit, another thread may still be in a call, and the GPU's driver may be gone.
        weakref.finalize(self, lambda _: destroy(handle), needs).atexit = False


@_abi.Log  # type: ignore[untyped-decorator]
def _log(_: int, level: int, message: bytes) -> None:
    severity = logging.WARNING if level == _abi.LOG_WARNING else logging.INFO
    logger.log(severity, "%s", message.decode(errors="replace"))


class Context(_Handle):
    def __init__(self, options: _abi.ContextOptions, allocator: Allocator) -> None:
        options.log = _log
        options.allocate = _abi.Allocate(lambda _, size: allocator.allocate(size))
        options.release = _abi.Release(lambda _, address: allocator.release(address))
        with calling_back():
            handle = _made(library.twinfuse_context_create, options)
        super().__init__(handle, library.twinfuse_context_destroy, needs=options)

    def info(self) -> _abi.ContextInfo:
        info = _abi.ContextInfo()
        library.twinfuse_context_get_info(self.handle, info)
        return info

    def describe(self) -> str:
        return _text(library.twinfuse_context_describe, self.handle)

    def checks(self) -> dict[str, Any]:
        return dict(json.loads(_text(library.twinfuse_check_report, self.handle, _abi.JSON)))


class Layer(_Handle):
    def __init__(self, channels: int, nodes: Sequence[str]) -> None:
        """A network, from the text of its nodes."""
        network = ctypes.c_void_p()
        library.twinfuse_network_create(channels, ctypes.byref(network), _abi.Value())
        try:
            for node in nodes:
                library.twinfuse_network_add(network, node.encode(), None, 0, None)
            super().__init__(_made(library.twinfuse_network_layer, network), library.twinfuse_layer_destroy)
        finally:
            library.twinfuse_network_destroy(network)


class Plan(_Handle):
    def __init__(self, context: Context, layer: Layer, options: _abi.PlanOptions) -> None:
        with calling_back():
            handle = _made(library.twinfuse_plan_create, context.handle, layer.handle, options)
        super().__init__(handle, library.twinfuse_plan_destroy, needs=(context, options))
        _trim_heap(0)
        info = self._info()
        outputs = [info.output, *map(self._more_output, range(info.more_output_count))]
        self.output_shapes = [(n, c, h, w) for n, h, w, c in (each.shape for each in outputs)]
        self.saved_bytes: int = info.saved_bytes
        self.workspace_bytes: int = info.workspace_bytes
        self.workspace_bytes_any_layout: int = info.workspace_bytes_any_layout
        self.single_backward_saving: int = info.single_backward_saving

    def _info(self) -> _abi.PlanInfo:
        info = _abi.PlanInfo()
        library.twinfuse_plan_get_info(self.handle, info)
        return info

    def _more_output(self, index: int) -> Any:
        info = _abi.TensorInfo()
        library.twinfuse_plan_get_more_output(self.handle, index, info)
        return info.tensor

    def outdated(self) -> bool:
        return bool(self._info().outdated)

    def report(self) -> str:
        return _text(library.twinfuse_plan_report, self.handle, _abi.PLAIN_TEXT)
