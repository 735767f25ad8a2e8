"""Ties a model's modules to twinfuse, and unties them."""

import os
from collections.abc import Iterable
from typing import Literal, TypeVar

from torch import nn

from twinfuse._errors import InvalidArgumentError
from twinfuse._handles import logger
from twinfuse._paths import at_or_below
from twinfuse.torch import _private
from twinfuse.torch._forwards import mark, unmark
from twinfuse.torch._layers import Layer
from twinfuse.torch._options import Options, matches
from twinfuse.torch._session import DEFAULT_SESSION, Session

Model = TypeVar("Model", bound=nn.Module)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")


def _patterns(name: str, given: str | Iterable[str], model: nn.Module) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    paths = [path for path, _ in model.named_modules()]
    for each in patterns:
        if not isinstance(each, str) or not any(matches(path, each) for path in paths):
            raise InvalidArgumentError(
                f"The option {name} has {each!r}, which is the path of no module of the model."
            )
    return patterns


def _require_fault_target(model: nn.Module, options: Options) -> None:
    wanted = options.fault_path
    targets = [
        path
        for path, each in model.named_modules()
        if options.selects(path) and (isinstance(each, (nn.Conv2d, Layer)) or _private.has_statistics(each))
    ]
    if not any(at_or_below(path, wanted) for path in targets):
        raise InvalidArgumentError(
            f"The planted fault is at '{wanted}', where the model has nothing to fuse."
        )


def fuse(
    model: Model,
    *,
    backend: Literal["auto", "legacy", "graph", "reference"] = "auto",
    check_every: int = 0,
    on_mismatch: Literal["stop", "log", "ban"] = "stop",
    replay_dir: str | os.PathLike[str] | None = None,
    tune: bool = True,
    plant_fault: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] = (),
) -> Model:
    """Runs the model's convolutions, batch norms and what lies between them in twinfuse. Returns the model.

    Its modules, their classes, its parameters and its state_dict keys stay. The first call finds what can be
    fused. After that, `report(model)` tells what was left alone, and why.

    Args:
        backend: `auto` takes the fastest right plan of any backend, and `reference` for CPU tensors.
        check_every: checks the first call of each layer and then every so many, backward too. 0 is never.
        on_mismatch: `stop` raises MismatchError. `log` warns. `ban` also plans without the wrong candidate.
        replay_dir: where a mismatch saves its layer and inputs, for `twinfuse check`.
        tune: False takes the first admitted plan instead of the fastest.
        plant_fault: `border-row`, `biased-variance`, `unrounded-statistics` or `wrong-wiring`, and
            optionally `:` and a module's path.
        include: fuses only these modules, and all below them. Each is a path, in which `*` matches anything.
        exclude: leaves these to PyTorch.
    """
    require_module(model)
    folder = None if replay_dir is None else os.fspath(replay_dir)
    included = None if include is None else _patterns("include", include, model)
    excluded = _patterns("exclude", exclude, model)
    options = Options(backend, check_every, on_mismatch, folder, tune, plant_fault, included, excluded)
    if plant_fault is not None:
        _require_fault_target(model, options)
    for module in model.modules():
        unmark(module)
    if not mark(model, Session(options), ""):
        logger.warning("fuse() found no batch norm to fuse.")
    return model


def unfuse(model: Model) -> Model:
    """Undoes fuse() in place, and returns the model. twinfuse's own layers go back to the default options."""
    require_module(model)
    for module in model.modules():
        unmark(module)
    for module in model.modules():
        if isinstance(module, Layer):
            mark(module, DEFAULT_SESSION, "", only_new=True)
    return model
