"""Turns a model's modules into their fused forms, and back."""

import os
from typing import Literal, TypeVar

from torch import nn

from twinfuse._errors import InvalidArgumentError
from twinfuse._handles import logger
from twinfuse._spec import at_or_below
from twinfuse.torch._fused import Fused, fused_class
from twinfuse.torch._options import Options
from twinfuse.torch._session import Session
from twinfuse.torch._site import Fusable
from twinfuse.torch._survey import Finding, require_module, survey

Model = TypeVar("Model", bound=nn.Module)


def _require_fault_target(model: nn.Module, findings: list[Finding], options: Options) -> None:
    wanted = options.fault_path
    fused = [path for each in findings for path in each.fused]
    # A plain sequence is listed under its convolution, and its batch norm is the next module.
    paths = [path for path, _ in model.named_modules()]
    fused += [norm for conv, norm in zip(paths, paths[1:], strict=False) if conv in fused]
    if wanted not in paths or not any(at_or_below(a, wanted) or at_or_below(wanted, a) for a in fused):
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
) -> Model:
    """Fuses the model's ResNet stems, blocks and conv-BN-ReLU sequences in place, and returns it.

    Its modules, parameters and state_dict keys stay. `report(model)` tells what was left alone, and why.

    Args:
        backend: `auto` takes the fastest right plan of any backend, and `reference` for CPU tensors.
        check_every: checks the first call of each layer and then every so many, backward too. 0 is never.
        on_mismatch: `stop` raises MismatchError. `log` warns. `ban` also plans without the wrong candidate.
        replay_dir: where a mismatch saves its layer and inputs, for `twinfuse check`.
        tune: False takes the first admitted plan instead of the fastest.
        plant_fault: `border-row`, `biased-variance`, `unrounded-statistics` or `wrong-wiring`, and
            optionally `:` and a module's path.
    """
    require_module(model)
    folder = None if replay_dir is None else os.fspath(replay_dir)
    options = Options(backend, check_every, on_mismatch, folder, tune, plant_fault)
    findings = survey(model)
    if plant_fault is not None:
        _require_fault_target(model, findings, options)

    unfuse(model)
    session = Session(options)
    whole = {each.module for each in findings if each.path in each.fused}
    for path, module, fused, left_alone in findings:
        for place, reason in left_alone.items():
            logger.info("%s is left alone: %s.", place or "The model", reason)
        # A Sequential plans the blocks in it as one.
        has_blocks = isinstance(module, nn.Sequential) and not whole.isdisjoint(module)
        if (fused or has_blocks) and not isinstance(module, Fusable):
            module.__class__ = fused_class(type(module)) or type(module)
        if isinstance(module, Fusable):
            module.__dict__.update(_twinfuse_session=session, _twinfuse_path=path)
    if not any(each.fused for each in findings):
        logger.warning("fuse() found nothing to fuse. twinfuse.torch.report(model) has the reasons.")
    return model


def unfuse(model: Model) -> Model:
    """Undoes fuse() in place, and returns the model. twinfuse's own layers go back to the default options."""
    require_module(model)
    for module in model.modules():
        for name in ("_twinfuse_session", "_twinfuse_path"):
            module.__dict__.pop(name, None)
        # A wrapper of the fused forward still needs its class, which without a session runs PyTorch.
        if isinstance(module, Fused) and module._is_underived() and "forward" not in module.__dict__:
            module.__class__ = module._unfused_class  # type: ignore[assignment]
    return model
