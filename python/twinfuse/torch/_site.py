"""A fused module's tie to its session."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from twinfuse import _abi
from twinfuse._errors import Error
from twinfuse._spec import Spec
from twinfuse.torch import _dispatch
from twinfuse.torch._recognize import BlockForm, Member, Unfusable
from twinfuse.torch._session import Session

_KIND_NAMES = {
    _abi.CONV_BN: "conv + batch norm",
    _abi.BASIC_BLOCK: "basic block",
    _abi.BOTTLENECK: "bottleneck",
    _abi.BATCH_NORM: "batch norm",
    _abi.CONV_BIAS: "conv + bias",
    _abi.BIAS: "bias",
    _abi.LAYER_NORM: "layer norm",
    _abi.MAX_POOL: "max pool",
    _abi.GLOBAL_AVG_POOL: "average pool",
    _abi.LINEAR: "linear",
}


def describe(spec: Spec) -> str:
    return _KIND_NAMES[spec.kind] + (" + add" if spec.residual else "") + (" + ReLU" if spec.relu else "")


class Survey(NamedTuple):
    """What one module makes of itself and its children. The keys are their names, and "" is its own."""

    fused: dict[str, str]
    left_alone: dict[str, str]
    covered: list[nn.Module]  # All that the entries speak for.


class Fusable(nn.Module):
    """The base of all that twinfuse runs. Pickles hold the two attributes below by name."""

    _twinfuse_session: Session | None = None  # None leaves it to PyTorch.
    _twinfuse_path = ""  # In the model that was fused.

    def __prepare_scriptable__(self) -> NoReturn:
        raise Error(
            f"torch.jit.script cannot compile a {type(self).__name__}. Use torch.jit.trace or torch.export, "
            "or undo fuse() with twinfuse.torch.unfuse(model).",
            "unsupported",
        )

    def _block_form(self) -> BlockForm | None:
        """None unless it is a residual block."""
        return None

    def _survey(self) -> Survey:
        raise NotImplementedError

    def _survey_whole(self, read: Callable[[], Member]) -> Survey:
        covered = list(self.modules())
        try:
            return Survey({"": describe(read().spec)}, {}, covered)
        except Unfusable as refusal:
            return Survey({}, {"": refusal.args[0]}, covered)

    def _try_fused(
        self, read: Callable[[], Sequence[Member]], x: Tensor, z: Tensor | None = None, interior: bool = False
    ) -> Tensor | None:
        """Runs what `read` gives. None means that the caller has to run it in PyTorch."""
        session = self._twinfuse_session
        if session is None or _dispatch.is_traced(x):
            return None
        try:
            return _dispatch.run(session, read(), x, z, interior)
        except Unfusable as refusal:
            if not torch.compiler.is_compiling():
                session.note_fallback(self._twinfuse_path, refusal.args[0])
            return None
