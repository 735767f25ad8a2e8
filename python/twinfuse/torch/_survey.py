"""Finds what can be fused in a model, and changes nothing."""

from typing import NamedTuple

from torch import nn

from twinfuse._errors import InvalidArgumentError
from twinfuse._spec import join_path
from twinfuse.torch._fused import Fused, fused_class
from twinfuse.torch._recognize import is_norm, patch_among
from twinfuse.torch._site import Fusable


class Finding(NamedTuple):
    path: str
    module: nn.Module
    # Both by path in the model.
    fused: dict[str, str]
    left_alone: dict[str, str]


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"The model is a {type(model).__name__}; it must be a torch.nn.Module.")


def _as_fusable(module: nn.Module) -> Fusable | None:
    """The module itself, or a fused twin that shares its children."""
    if isinstance(module, Fusable):
        return module
    kind = fused_class(type(module))
    if kind is None:
        return None
    twin = kind.__new__(kind)
    twin.__dict__.update(module.__dict__)
    return twin


def survey(model: nn.Module) -> list[Finding]:
    """One finding for each module that twinfuse knows, and for each batch norm outside those."""
    findings = []
    covered: set[nn.Module] = set()
    for path, module in model.named_modules():
        is_own_layer = isinstance(module, Fusable) and not isinstance(module, Fused)
        if module in covered and not is_own_layer:
            continue
        fusable = _as_fusable(module)
        if fusable is None:
            if is_norm(module):
                reason = "it follows no Conv2d in a Sequential, a ResNet's stem or a known block"
                findings.append(Finding(path, module, {}, {path: reason}))
            continue
        if "forward" in module.__dict__:
            findings.append(Finding(path, module, {}, {path: "its forward has been replaced"}))
            continue
        if isinstance(fusable, Fused) and (patch := patch_among(fusable._known_methods)):
            findings.append(Finding(path, module, {}, {path: patch}))
            continue
        own = fusable._survey()
        covered.update(own.covered)
        fused = {join_path(path, name): what for name, what in own.fused.items()}
        left_alone = {join_path(path, name): why for name, why in own.left_alone.items()}
        findings.append(Finding(path, module, fused, left_alone))
    return findings
