"""Splits modules that run one after the other into runs, each of which is one plan."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import nn

from twinfuse._spec import join_path
from twinfuse.torch._recognize import Member, Unfusable, has_hooks, is_norm, read_block, read_conv_bn_at
from twinfuse.torch._site import Fusable

Children = Sequence[tuple[str, nn.Module]]


class Run(NamedTuple):
    children: list[tuple[str, nn.Module]]
    members: list[Member]  # Empty for a child that is simply called.
    refusal: str = ""  # Why a convolution and the norm after it are not fused.


def _read_front(owner: Fusable, children: Children) -> Run:
    name, module = children[0]
    alone = [children[0]]
    if isinstance(module, Fusable):
        form = module._block_form()
        if form is None or module._twinfuse_session is not owner._twinfuse_session or has_hooks(module):
            return Run(alone, [])
        if type(module).__call__ is not nn.Module.__call__:
            return Run(alone, [])
        try:
            return Run(alone, [read_block(module, form, join_path(owner._twinfuse_path, name))])
        except Unfusable:
            return Run(alone, [])  # The block gives the reason itself.
    if not isinstance(module, nn.Conv2d) or len(children) < 2 or not is_norm(children[1][1]):
        return Run(alone, [])
    if isinstance(children[1][1], Fusable):  # twinfuse's own BatchNorm runs itself.
        return Run(alone, [])
    try:
        members, taken = read_conv_bn_at(children, owner._twinfuse_path)
    except Unfusable as refusal:
        return Run(list(children[:2]), [], refusal.args[0])
    return Run(list(children[:taken]), members)


def pieces(owner: Fusable, children: Children, outputs: Container[str] = ()) -> list[Run]:
    """The smallest runs. None goes on past a child whose name is in `outputs`."""
    longest = 4  # Convolution, norm, ReLU and pool.
    found = []
    start = 0
    while start < len(children):
        front = []
        for child in children[start : start + longest]:
            front.append(child)
            if child[0] in outputs:
                break
        found.append(_read_front(owner, front))
        start += len(found[-1].children)
    return found


def runs(owner: Fusable, children: Children, outputs: Container[str] = ()) -> list[Run]:
    """The longest runs, since the library also fuses across the members of a plan."""
    joined: list[Run] = []
    norms: set[int] = set()  # One plan cannot update the same statistics twice.
    for piece in pieces(owner, children, outputs):
        own = {id(norm) for member in piece.members for norm in member.norms}
        last = joined[-1] if joined else Run([], [])
        if piece.members and last.members and last.children[-1][0] not in outputs and not own & norms:
            joined[-1] = Run(last.children + piece.children, last.members + piece.members)
            norms = norms | own
        else:
            joined.append(piece)
            norms = own
    return joined
