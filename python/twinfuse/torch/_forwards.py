"""What fuse() puts in the place of a module's forward: an attribute of the instance, so its class stays."""

import inspect
import operator
from collections.abc import Iterable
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
_GUARDS = ("__prepare_scriptable__", "_replicate_for_data_parallel")


class Forward:
    """Stands in for a method, and is traced as that method. Pickles name these classes and their module."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = module, name
        self.hooked = False  # As of the latest call of a module around it.
        self.callee = module
        self.entrance: Any = None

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
                return _entrance(self)(self, arguments, options)
            return _run_eagerly(self, session, arguments, options)
        return self.unfused(arguments, options)

    @_private.never_a_frame
    def unfused(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return getattr(type(self.callee), self.name)(self.callee, *arguments, **options)

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """An eager call, outside of any graph."""
        module = self.module
        if _private.has_statistics(module) and session.options.selects(path_of(module)):
            self._note_unfused(session)
        return self.unfused(arguments, options)

    def _note_unfused(self, session: Session) -> None:
        module, ledger = self.module, session.ledger
        reason = _capture.circumstance.reason or "it was called by itself, outside of any fused forward"
        if _private.has_hooks(module):
            reason = HAS_HOOKS
        elif module.training and getattr(module, "momentum", 0) is None:
            reason = "its momentum is None, so that each step has another; give it a number"
        if module in ledger.fused:
            ledger.note_fallback(path_of(module), reason)
        else:
            ledger.leave_alone(module, reason)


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
        self._classes: list[type[nn.Module]] = []

    def _look_again(self, session: Session) -> None:
        """Dynamo guards what it has traced, but neither new hooks nor patches to classes."""
        self._looked_at = _changes()
        mark(self.module, session, path_of(self.module), only_new=True)
        self._classes = list({type(each): None for each in self.module.modules()})
        self._hooked = []
        for each in self.module.modules():
            hooked = _private.has_hooks(each)
            if hooked and "forward" not in vars(each):
                _install(each, Forward(each))
            if each is not self.module and isinstance(forward := vars(each).get("forward"), Forward):
                forward.hooked = hooked
                _private.call_uncompiled(each, hooked)
                self._hooked += [each] if hooked else []

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        module = self.module
        method = getattr(type(module), self.name)
        if reason := _private.interception():
            return _capture.run_because(reason, method, module, *arguments, **options)
        if self._looked_at != _changes() or not all(map(_private.has_hooks, self._hooked)):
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


def _enter(forward: Forward, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    announce(getattr(forward.module, SESSION).token, getattr(forward.module, PATH))
    return forward.unfused(arguments, options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _entrance(forward: Forward) -> Any:
    """Where Dynamo starts a graph. It would start none in a forward of PyTorch's own."""
    forward.entrance = forward.entrance or _capture.own_copy(_enter)
    return forward.entrance


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(
    forward: Forward, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    if _private.is_recording():
        return forward.unfused(arguments, options)
    return forward.run(session, arguments, options)


class Guard:
    """Stands in for one of the methods in _GUARDS."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self) -> nn.Module:
        return self._replicate() if self.name == _GUARDS[1] else self._refuse_scripting()

    def _refuse_scripting(self) -> NoReturn:
        raise Error(
            f"torch.jit.script cannot compile a fused {type(self.module).__name__}. Use torch.jit.trace or "
            "torch.export, or undo fuse() with twinfuse.torch.unfuse(model).",
            "unsupported",
        )

    def _replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and ours would call the original."""
        replica: nn.Module = getattr(type(self.module), self.name)(self.module)
        _private.call_uncompiled(replica, False)
        for name, each in vars(self.module).items():
            if isinstance(each, Forward):
                vars(replica)[name] = twin = type(each)(replica, name)
                if isinstance(twin, Captured) and isinstance(each, Captured):
                    twin.captures = each.captures
            elif isinstance(each, Guard):
                vars(replica)[name] = Guard(replica, name)
        return replica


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
    if (session := session_of(parent)) is not None:
        _registrations += 1
        if session_of(child) is None:
            mark(child, session, join_path(path_of(parent), name), only_new=True)
    elif type(parent).forward is nn.Sequential.forward and "forward" not in vars(parent):
        session = session_of(child)
        if session is not None and not session.is_default:
            vars(parent).update({SESSION: session, PATH: path_of(child).rpartition(".")[0]})
            _install(parent, Slice(parent))


class Slice(Captured):
    """A program may slice a Sequential anew for each call, so the session keeps the captures."""

    def run(self, session: Session, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        key = tuple(map(id, _private.children(self.module)))
        self.captures = session.captures_of_slices.setdefault(key, {})
        return super().run(session, arguments, options)


nn.modules.module.register_module_module_registration_hook(_on_new_child)
