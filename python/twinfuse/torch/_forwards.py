"""What fuse() puts in the place of a module's forward: an attribute of the instance, so its class stays."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from twinfuse._errors import Error
from twinfuse._paths import join_path
from twinfuse.torch import _capture, _private, _sync
from twinfuse.torch._backends import announce
from twinfuse.torch._capture import Capture
from twinfuse.torch._owners import PATH, SESSION, path_of, session_of
from twinfuse.torch._session import Session

_MOST_CAPTURES = 16  # For one method: each for other hooks, patches or children.
HAS_HOOKS = "it has hooks; on the block around it, they would leave it fused"
_MOST_SLICES = 64


class Forward:
    """Stands in for a method, and is traced as that method. Pickles name these classes and their module."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = module, name
        self.hooked = False  # As of the latest call of a module around it.
        self.callee = module
        self.entrances: dict[object, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.name)

    @property
    def __wrapped__(self) -> Any:
        """For inspect.signature, by which some trainers choose what to pass."""
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __code__(self) -> Any:
        """torch.export asks for it."""
        return self.__wrapped__.__code__

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __name__(self) -> str:
        return self.name

    @_private.never_a_frame
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        module = self.module
        session = getattr(module, SESSION, None)
        if session is not None and torch.compiler.is_dynamo_compiling():
            if announce(session.token, getattr(module, PATH)) and self.hooked:
                _private.graph_break()
        elif session is not None:
            # Inside a function that someone else compiles, that backend is to get the graph.
            if _private.in_compiled_function() and not _capture.circumstance.reason:
                return _entrance(self)(self.callee, *arguments, **options)
            return _run_eagerly(self, session, arguments, options)
        return self.unfused(arguments, options)

    @_private.never_a_frame
    def unfused(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return getattr(type(self.callee), self.name)(self.callee, *arguments, **options)

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """An eager call, outside of any graph."""
        self.note_unfused(session)
        return self.unfused(arguments, options)

    def note_unfused(self, session: Session) -> None:
        module = self.module
        if not _private.has_statistics(module) or not session.options.selects(path_of(module)):
            return
        reason = _capture.circumstance.reason or "it was called by itself, outside of any fused forward"
        if _private.has_hooks(module):
            reason = HAS_HOOKS
        elif module.training and getattr(module, "momentum", 0) is None:
            reason = "its momentum is None, so that each step has another; give it a number"
        session.ledger.note_call_in_pytorch(module, path_of(module), reason)


class Synchronized(Forward):
    def __init__(self, module: nn.SyncBatchNorm, name: str = "forward") -> None:
        super().__init__(module, name)
        self.callee = _sync.twin_of(module)


class Captured(Forward):
    """Of a module with norms below it."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        super().__init__(module, name)
        self.captures: dict[object, Capture] = {}
        self._looked_at = (-1, -1)
        self._hooked: list[nn.Module] = []
        self._modules: list[nn.Module] = []
        self._types: tuple[type[nn.Module], ...] = ()  # Of those.
        self._classes: tuple[type[nn.Module], ...] = ()  # Without repeats.

    def _look_again(self, session: Session) -> None:
        """Dynamo guards what it has traced, but neither new hooks nor changes of class."""
        self._looked_at = _changes()
        mark(self.module, session, path_of(self.module), only_new=True)
        self._modules = [
            each for each in self.module.modules() if not isinstance(each, torch.jit.ScriptModule)
        ]
        if self._types and self._types != tuple(map(type, self._modules)):
            self.captures.clear()
        self._types = tuple(map(type, self._modules))
        self._classes = tuple(dict.fromkeys(self._types))
        self._hooked = []
        for each in self._modules[1:]:
            hooked = _private.has_hooks(each)
            if hooked and "forward" not in vars(each):
                _install(each, Forward(each))
            if isinstance(forward := vars(each).get("forward"), Forward):
                forward.hooked = hooked
                _private.call_uncompiled(each, hooked)
                self._hooked += [each] if hooked else []

    def _is_as_before(self) -> bool:
        same_types = self._types == tuple(map(type, self._modules))
        return self._looked_at == _changes() and same_types and all(map(_private.has_hooks, self._hooked))

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        module = self.module
        method = getattr(type(module), self.name)
        if reason := _private.interception():
            return _capture.run_because(reason, method, module, *arguments, **options)
        session.ledger.has_run = True
        if not self._is_as_before():
            self._look_again(session)
        state = (
            method,
            _private.convolution_method(),
            len(_private.children(module)),
            *map(id, self._hooked),
            *map(_FORWARD_OF, self._classes),
        )
        if (capture := self.captures.get(state)) is None:
            if len(self.captures) >= _MOST_CAPTURES:
                self.captures.clear()
            capture = self.captures[state] = Capture(module, method)
        return capture(module, *arguments, **options)


_FORWARD_OF = operator.attrgetter("forward")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _entrance(forward: Forward) -> Any:
    """Where Dynamo can start a graph, which it does not in a forward of PyTorch's own."""
    module = forward.module
    method = _capture.traceable(module, getattr(type(forward.callee), forward.name))

    def enter(callee: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            announce(getattr(callee, SESSION).token, getattr(callee, PATH), True)
        else:
            _note_uncompiled(forward)
        return method(callee, *arguments, **options)

    if method not in forward.entrances:
        # Norms below it announce themselves, and Dynamo can go on after a graph break in the method itself.
        is_leaf = not isinstance(forward, Captured) or getattr(module, "_twinfuse_normless", False)
        forward.entrances[method] = _capture.own_copy(enter if is_leaf else method)
    return forward.entrances[method]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_uncompiled(forward: Forward) -> None:
    reason = _private.interception() or "torch.compile has not compiled its call"
    _capture.run_because(reason, forward.note_unfused, getattr(forward.module, SESSION))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(
    forward: Forward, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if _private.is_recording():
        return forward.unfused(arguments, options)
    return forward.run(session, arguments, options)


def _refuse_scripting(module: nn.Module) -> NoReturn:
    raise Error(
        f"torch.jit.script cannot compile a fused {type(module).__name__}. Use torch.jit.trace or "
        "torch.export, or undo fuse() with twinfuse.torch.unfuse(model).",
        "unsupported",
    )


def _forwards_of(module: nn.Module) -> dict[str, Forward]:
    return {name: each for name, each in vars(module).items() if isinstance(each, Forward)}


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, and ours would call the original."""
    replica: nn.Module = getattr(type(module), _private.REPLICATE)(module)
    _private.call_uncompiled(replica, False)
    for name, each in _forwards_of(module).items():
        _install(replica, twin := type(each)(replica, name))
        if isinstance(twin, Captured) and isinstance(each, Captured):
            twin.captures = each.captures
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """So would those of a shallow copy."""
    parts: Any = type(module).__reduce_ex__(module, max(protocol, 2))
    if parts[1] != (type(module),) or not isinstance(parts[2], dict):
        return parts
    state = {name: each for name, each in parts[2].items() if not isinstance(each, (Forward, Guard))}
    kinds = {name: type(each) for name, each in _forwards_of(module).items()}
    return new_module, (type(module), kinds), state, *parts[3:]


def new_module(kind: type[nn.Module], forwards: dict[str, type[Forward]]) -> nn.Module:
    """Without its state. Pickles name this function and its module."""
    module = kind.__new__(kind)
    for name, each in forwards.items():
        _install(module, each(module, name))
    return module


_GUARDS: dict[str, Callable[..., Any]] = {
    "__prepare_scriptable__": _refuse_scripting,
    _private.REPLICATE: _replicate,
    "__reduce_ex__": _reduce,
}


class Guard:
    """Stands in for a method that would otherwise trip over a Forward."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *arguments: Any) -> Any:
        return _GUARDS[self.name](self.module, *arguments)


def _install(module: nn.Module, forward: Forward) -> None:
    vars(module)[forward.name] = forward
    vars(module).update({name: Guard(module, name) for name in _GUARDS})


def _forward_names(kind: type[nn.Module]) -> Iterable[str]:
    """Such as forward_features, which callers use in the place of forward."""
    return (
        name
        for name in dir(kind)
        if name.startswith("forward") and inspect.isfunction(inspect.getattr_static(kind, name))
    )


def mark(module: nn.Module, session: Session, path: str, only_new: bool = False) -> bool:
    """Ties the module and all below it to the session. Returns whether any of them has something to fuse."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if session_of(module) is None or not only_new:
        vars(module).update({SESSION: session, PATH: path})
    own = session_of(module) or session
    below = [
        mark(each, own, join_path(path_of(module), name), only_new) for name, each in module.named_children()
    ]
    is_norm = _private.has_statistics(module)
    if any(below) or getattr(module, "_twinfuse_normless", False):
        for name in _forward_names(type(module)):
            if name not in vars(module) and getattr(type(module), name) is not nn.Module.forward:
                _install(module, Captured(module, name))
        return True
    if is_norm and "forward" not in vars(module):
        _install(module, Synchronized(module) if isinstance(module, nn.SyncBatchNorm) else Forward(module))
    return is_norm and own.options.selects(path_of(module))


def unmark(module: nn.Module) -> None:
    _private.call_uncompiled(module, False)
    for name, each in list(vars(module).items()):
        if name in (SESSION, PATH) or isinstance(each, (Forward, Guard)):
            del vars(module)[name]


_registrations = 0


def _changes() -> tuple[int, int]:
    return _private.hooks_registered(), _registrations


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Follows a swapped child, and a Sequential that is made of a fused model's modules, as a slice is."""
    global _registrations
    if child is None or torch.compiler.is_dynamo_compiling():
        return
    forward = vars(parent).get("forward")
    if isinstance(forward, Slice):
        if session_of(child) is not session_of(parent) and _has_state(
            child
        ):  # fuse() was not asked to take it.
            unmark(parent)
    elif (session := session_of(parent)) is not None:
        _registrations += 1
        if session_of(child) is None:
            mark(child, session, join_path(path_of(parent), name), only_new=True)
    elif type(parent).forward is nn.Sequential.forward and forward is None:
        session, earlier = session_of(child), _private.children(parent)
        if (
            session is not None
            and not session.is_default
            and not any(map(_has_state, (each for each in earlier if each is not None)))
        ):
            vars(parent).update({SESSION: session, PATH: path_of(child).rpartition(".")[0]})
            _install(parent, Slice(parent))


def _has_state(module: nn.Module) -> bool:
    return next(itertools.chain(module.parameters(), module.buffers()), None) is not None


class Slice(Captured):
    """A program may slice a Sequential anew for each call, so the session keeps the captures."""

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        key = tuple(id(each) if _has_state(each) else type(each) for each in _private.children(self.module))
        if len(session.captures_of_slices) > _MOST_SLICES:
            session.captures_of_slices.clear()
        self.captures = session.captures_of_slices.setdefault(key, {})
        return super().run(session, arguments, options)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
