"""Fused forms of other packages' modules.

fuse() gives a module a subclass of its own class, so it keeps its identity, children and hooks, and its own
forward stays at hand for whatever twinfuse cannot run.
"""

from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from twinfuse import _abi
from twinfuse.torch import _chain, _dispatch
from twinfuse.torch._memory import is_channels_last
from twinfuse.torch._recognize import (
    BlockForm,
    Member,
    Methods,
    Unfusable,
    has_hooks,
    is_original,
    patch_among,
    read_block,
)
from twinfuse.torch._site import Fusable, Survey, describe


class Fused(Fusable):
    _unfused_class: ClassVar[type[nn.Module]]
    _known_methods: ClassVar[Methods]  # Those of that class which this one stands in for.

    def _is_underived(self) -> bool:
        """False for a class that someone has derived from a fused one."""
        return "_unfused_class" in vars(type(self))

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        if not self._is_underived():
            return super().__reduce_ex__(protocol)
        return restore_module, (self._unfused_class,), self.__getstate__()  # type: ignore[no-untyped-call]


class _Block(Fused):
    _form: ClassVar[BlockForm]

    def _block_form(self) -> BlockForm | None:
        # A class that was derived from this one later may have a forward of its own.
        is_known = type(self).forward is _Block.forward and not patch_among(self._known_methods)
        return self._form if is_known else None

    def _read_members(self) -> list[Member]:
        if patch := patch_among(self._known_methods):
            raise Unfusable(patch)
        return [read_block(self, self._form, self._twinfuse_path)]

    def _survey(self) -> Survey:
        return self._survey_whole(lambda: read_block(self, self._form, ""))

    def forward(self, x: Tensor) -> Any:
        y = self._try_fused(self._read_members, x)
        return super().forward(x) if y is None else y


class _Chain(Fused):
    """Has children that run one after the other."""

    def _children_in_turn(self) -> _chain.Children:
        return [(name, child) for name, child in self._modules.items() if child is not None]

    def _returned_children(self) -> Container[str]:
        return ()

    def _survey(self) -> Survey:
        survey = Survey({}, {}, [])
        for piece in _chain.pieces(self, self._children_in_turn(), self._returned_children()):
            name, first = piece.children[0]
            if piece.refusal:
                survey.left_alone[name] = piece.refusal
            elif piece.members and not isinstance(first, Fusable):
                survey.fused[name] = " + ".join(describe(member.spec) for member in piece.members)
            else:
                continue
            survey.covered.extend(child for _, child in piece.children)
        return survey

    def _is_bypassed(self, x: object) -> bool:
        return (
            self._twinfuse_session is None or _dispatch.is_traced(x) or bool(patch_among(self._known_methods))
        )

    def _run_children(self, run: _chain.Run, x: Tensor, interior: bool = False) -> Any:
        y = self._try_fused(lambda: run.members, x, interior=interior) if run.members else None
        if y is not None:
            return y
        for _, child in run.children:
            x = child(x)
        return x


class _Sequential(_Chain):
    def forward(self, input: Any) -> Any:
        if self._is_bypassed(input):
            return super().forward(input)
        for run in _chain.runs(self, self._children_in_turn()):
            input = self._run_children(run, input)
        return input


class _LayerGetter(_Chain):
    """The body of torchvision's detection and segmentation backbones."""

    return_layers: dict[str, str]

    def _returned_children(self) -> Container[str]:
        return self.return_layers

    def forward(self, x: Tensor) -> Any:
        if self._is_bypassed(x):
            return super().forward(x)
        features = OrderedDict()
        for run in _chain.runs(self, self._children_in_turn(), self.return_layers):
            x = self._run_children(run, x)
            last = run.children[-1][0]
            if last in self.return_layers:
                features[self.return_layers[last]] = x
        return features


def _unchanged(x: Tensor) -> Tensor:
    return x


class _PastStem:
    """Stands in for a ResNet whose stem has already run."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self.conv1 = self.bn1 = self.relu = self.act1 = self.maxpool = _unchanged

    def __getattr__(self, name: str) -> Any:
        return getattr(self._network, name)


_TAKE_ANY_LAYOUT = ("torch.nn.", "torchvision.", "timm.", "twinfuse.")


def _shows_activations(module: nn.Module) -> bool:
    """To a hook or to someone else's module, which may count on their layout, as view() does."""
    for name, child in module._modules.items():
        if child is None or name == "fc":
            continue
        if has_hooks(child) or not type(child).__module__.startswith(_TAKE_ANY_LAYOUT):
            return True
        if child._modules and _shows_activations(child):
            return True
    return False


class _ResNet(_Chain):
    _stem_names: ClassVar[tuple[str, ...]]

    def _children_in_turn(self) -> _chain.Children:
        return [(name, getattr(self, name)) for name in self._stem_names]

    def _with_fused_stem(self, method: str, x: Tensor) -> Any:
        """Calls that method of the network's own class."""
        original = getattr(self._unfused_class, method)
        if self._is_bypassed(x):
            return original(self, x)
        interior = is_channels_last(x) or not _shows_activations(self)
        for run in _chain.runs(self, self._children_in_turn()):
            x = self._run_children(run, x, interior)
        return original(_PastStem(self), x)


class _TorchvisionResNet(_ResNet):
    _stem_names = ("conv1", "bn1", "relu", "maxpool")

    def _forward_impl(self, x: Tensor) -> Any:
        return self._with_fused_stem("_forward_impl", x)


class _TimmResNet(_ResNet):
    _stem_names = ("conv1", "bn1", "act1", "maxpool")

    def forward_features(self, x: Tensor) -> Any:
        features = self._with_fused_stem("forward_features", x)
        if self._is_bypassed(x) or is_channels_last(x):
            return features
        weights_are_channels_last = any(is_channels_last(each) for each in self.parameters())
        return features if weights_are_channels_last else features.contiguous()


_TIMM_EXTRAS = ("drop_block", "aa", "se", "drop_path")
# By class. A subclass counts if it has inherited its forward, and for a chain the methods named here.
_BLOCKS = {
    "torchvision.models.resnet.BasicBlock": BlockForm(_abi.BASIC_BLOCK, ("relu",)),
    "torchvision.models.resnet.Bottleneck": BlockForm(_abi.BOTTLENECK, ("relu",)),
    "timm.models.resnet.BasicBlock": BlockForm(_abi.BASIC_BLOCK, ("act1", "act2"), _TIMM_EXTRAS),
    "timm.models.resnet.Bottleneck": BlockForm(_abi.BOTTLENECK, ("act1", "act2", "act3"), _TIMM_EXTRAS),
}
_CHAINS: dict[str, tuple[type[_Chain], tuple[str, ...]]] = {
    "torch.nn.modules.container.Sequential": (_Sequential, ("forward",)),
    "torchvision.models._utils.IntermediateLayerGetter": (_LayerGetter, ("forward",)),
    "torchvision.models.resnet.ResNet": (_TorchvisionResNet, ("forward", "_forward_impl")),
    "timm.models.resnet.ResNet": (_TimmResNet, ("forward", "forward_features")),
}


def _subclass(kind: type[nn.Module], base: type[Fused], names: Sequence[str], **members: Any) -> type[Fused]:
    methods = tuple((kind, name, getattr(kind, name)) for name in names)
    members.update(_unfused_class=kind, _known_methods=methods, __module__=__name__)
    return type(f"Fused{kind.__name__}", (base, kind), members)


def _derive(kind: type[nn.Module]) -> type[Fused] | None:
    for owner, form in _BLOCKS.items():
        if is_original(kind, owner, "forward"):
            return _subclass(kind, _Block, ["forward"], _form=form)
    if issubclass(kind, nn.Sequential) and kind.__iter__ is not nn.Sequential.__iter__:
        return None
    for owner, (base, names) in _CHAINS.items():
        if all(is_original(kind, owner, name) for name in names):
            return _subclass(kind, base, names)
    return None


_derived: dict[type[nn.Module], type[Fused]] = {}


def fused_class(kind: type[nn.Module]) -> type[Fused] | None:
    """None unless twinfuse knows what the class computes, or did before someone patched it."""
    if kind not in _derived and (derived := _derive(kind)):
        _derived[kind] = derived
    return _derived.get(kind)


def restore_module(kind: type[nn.Module]) -> nn.Module:
    """Pickles name this function and its module. A class that is no longer known comes back unfused."""
    restored = fused_class(kind) or kind
    return restored.__new__(restored)
