"""Owners of the C interface's contexts, layers and plans."""

import contextlib
import ctypes
import itertools
import json
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from twinfuse import _abi
from twinfuse._abi import library
from twinfuse._errors import InvalidArgumentError
from twinfuse._spec import Spec, join_path, label

logger = logging.getLogger("twinfuse")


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
    def __init__(self, handle: ctypes.c_void_p) -> None:
        super().__init__(handle, library.twinfuse_layer_destroy)

    @staticmethod
    def alone(spec: Spec) -> "Layer":
        """Without its path and modes."""
        options = spec._asdict() | spec.window._asdict()
        for name in ("path", "window", "training"):
            del options[name]
        for name in ("conv_name", "bn_name"):
            options[name] = options[name].encode() or None
        return Layer(_made(library.twinfuse_layer_create, _abi.LayerOptions(**options)))

    @staticmethod
    def sequence(specs: Sequence[Spec], backward: bool) -> "Layer":
        first = specs[0]
        if first.residual:  # A sequence has no z, so the path has to go into the names, if there are any.
            names = {name: getattr(first, name) for name in ("conv_name", "bn_name")}
            prefixed: dict[str, Any] = {
                key: join_path(first.path, name) for key, name in names.items() if name
            }
            return Layer.alone(first._replace(**prefixed))._with_modes(first.training, backward)
        for before, spec in itertools.pairwise(specs):
            channels = before.out_channels or before.in_channels
            if spec.in_channels != channels:
                raise InvalidArgumentError(
                    f"{label([spec])} takes {spec.in_channels} channels, "
                    f"but {label([before])} gives {channels}."
                )
        members = [Layer.alone(spec)._with_modes(spec.training, backward) for spec in specs]
        handles = (ctypes.c_void_p * len(specs))(*(member.handle for member in members))
        paths = (ctypes.c_char_p * len(specs))(*(spec.path.encode() for spec in specs))
        return Layer(_made(library.twinfuse_layer_sequence, handles, paths, len(specs)))

    def _owners(self, kind: int) -> list[tuple[str, int]]:
        """The path of each module that has a parameter of this kind, and that parameter's position."""
        found = []
        info = _abi.ParameterInfo()
        for position in range(library.twinfuse_layer_parameter_count(self.handle)):
            library.twinfuse_layer_get_parameter(self.handle, position, info)
            if info.kind == kind:
                found.append((info.name.decode().rpartition(".")[0], position))
        return found

    def norms(self) -> list[tuple[str, int]]:
        """Each batch norm's path, and the position of its running mean, which its variance follows."""
        return self._owners(_abi.RUNNING_MEAN)

    def convolutions(self) -> list[str]:
        return [path for path, _ in self._owners(_abi.CONV_WEIGHT)]

    def _with_modes(self, training: Sequence[bool], backward: bool) -> "Layer":
        change = library.twinfuse_layer_with_mode
        layer = Layer(_made(change, self.handle, _abi.FROZEN if backward else _abi.EVAL, None))
        for (path, _), trains in zip(self.norms(), training, strict=True):
            if trains:
                layer = Layer(_made(change, layer.handle, _abi.TRAIN, path.encode()))
        return layer


class Plan(_Handle):
    def __init__(self, context: Context, layer: Layer, options: _abi.PlanOptions) -> None:
        with calling_back():
            handle = _made(library.twinfuse_plan_create, context.handle, layer.handle, options)
        super().__init__(handle, library.twinfuse_plan_destroy, needs=context)
        info = self._info()
        n, h, w, c = info.output.shape
        self.output_shape: tuple[int, int, int, int] = (n, c, h, w)
        self.saved_bytes: int = info.saved_bytes
        self.workspace_bytes: int = info.workspace_bytes
        self.workspace_bytes_any_layout: int = info.workspace_bytes_any_layout

    def _info(self) -> _abi.PlanInfo:
        info = _abi.PlanInfo()
        library.twinfuse_plan_get_info(self.handle, info)
        return info

    def outdated(self) -> bool:
        return bool(self._info().outdated)

    def report(self) -> str:
        return _text(library.twinfuse_plan_report, self.handle, _abi.PLAIN_TEXT)
