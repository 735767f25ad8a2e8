"""What fuse() takes and leaves, and that the model means the same either way."""

import copy
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import (
    assert_really_fused,
    assert_same,
    conv_bn_relu,
    fused_copy,
    images,
    randomized,
    small_network,
    small_timm,
    step,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torchvision.models.resnet import BasicBlock, Bottleneck

import twinfuse
from twinfuse.torch import fuse, report, unfuse


def seeded_step(model, x):
    torch.manual_seed(2)
    return step(model, x)


def assert_means_the_same(model, x):
    fused = fused_copy(model)
    assert_same(seeded_step(fused, x), seeded_step(model, x))
    return fused


def test_modules_parameters_and_keys_stay_and_unfuse_goes_back():
    model = torchvision.models.resnet18()

    def inventory():
        return [
            (name, id(each))
            for name, each in [*model.named_modules(), *model.state_dict(keep_vars=True).items()]
        ]

    def classes():
        return [(type(each), list(vars(each))) for each in model.modules()]

    before, classes_before = inventory(), classes()
    assert fuse(model) is model
    assert inventory() == before
    assert isinstance(model.layer1[0], BasicBlock)
    assert list(report(model).fused) == ["conv1", *(f"layer{i}.{j}" for i in range(1, 5) for j in range(2))]
    assert not report(model).left_alone
    assert unfuse(fuse(model, check_every=5)) is model
    assert (inventory(), classes()) == (before, classes_before)
    assert not report(model).fused


def test_a_stage_is_one_plan(device):
    fused = assert_means_the_same(small_network().to(device), images(device))
    assert list(report(fused).plans) == ["0.0", "1.0"]


SEQUENCES = {
    "no relu": lambda: conv_bn_relu()[:2],
    "in-place activation after it": lambda: [*conv_bn_relu()[:2], nn.SiLU(inplace=True)],
    "in-place dropout after a pool": lambda: [*conv_bn_relu(), nn.MaxPool2d(2), nn.Dropout(inplace=True)],
    "pool with ceil_mode": lambda: [*conv_bn_relu(), nn.MaxPool2d(2, ceil_mode=True)],
    "NumPy's integers": lambda: [*conv_bn_relu(stride=np.int64(2)), nn.MaxPool2d(np.int64(2))],
    "bias": lambda: conv_bn_relu(bias=True),
    "depthwise": lambda: conv_bn_relu(groups=8, stride=2),
    "dilated": lambda: conv_bn_relu(dilation=(2, 1), padding=(2, 0)),
    "valid": lambda: conv_bn_relu(padding="valid"),
    "same, even filter": lambda: [nn.Conv2d(8, 5, (2, 4), padding="same"), nn.BatchNorm2d(5, 1e-3, 0.3)],
    "the same modules twice": lambda: conv_bn_relu() * 2,
    "torchvision's": lambda: [torchvision.ops.Conv2dNormActivation(8, 8)],
    "grouped, dilated bottleneck": lambda: [Bottleneck(8, 2, groups=2, base_width=128, dilation=2)],
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences(name, device):
    model = randomized(nn.Sequential(*SEQUENCES[name]())).to(device)
    assert_really_fused(assert_means_the_same(model, images(device, size=9, channels=8)))


class GatedBlock(BasicBlock):
    def forward(self, x):
        return super().forward(x) * x.sigmoid()


def changed(block, **children):
    for name, child in children.items():
        setattr(block, name, child)
    return block


def hooked(block, name):
    block.get_submodule(name).register_forward_hook(lambda module, inputs, y: y * 2)
    return block


def parametrized(block):
    nn.utils.parametrizations.weight_norm(block.conv1)
    return block


def sharing_a_norm(block):
    return changed(block, bn2=block.bn1)


def with_own_convolution(block):
    block.conv1._conv_forward = lambda x, weight, bias: x
    return block


TimmBlock = timm.models.resnet.BasicBlock
LEFT_ALONE = {
    "se, a SEModule": lambda: TimmBlock(8, 8, attn_layer="se"),
    "drop_path, a DropPath": lambda: TimmBlock(8, 8, drop_path=timm.layers.DropPath(0.5)),
    "act1 is a SiLU": lambda: TimmBlock(8, 8, act_layer=nn.SiLU),
    "conv2 has another filter": lambda: TimmBlock(8, 8, dilation=2, first_dilation=1),
    "bn1 has hooks": lambda: hooked(BasicBlock(8, 8), "bn1"),
    "relu has hooks": lambda: hooked(BasicBlock(8, 8), "relu"),
    "conv1 is a ParametrizedConv2d": lambda: parametrized(BasicBlock(8, 8)),
    "conv1 has a _conv_forward": lambda: with_own_convolution(BasicBlock(8, 8)),
    "bn1 is a GroupNorm": lambda: BasicBlock(8, 8, norm_layer=lambda c: nn.GroupNorm(2, c)),
    "bn2 has a momentum that is None": lambda: changed(
        BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, momentum=None)
    ),
    "differ in eps": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, eps=0.1)),
    "bn2 lacks a weight": lambda: changed(BasicBlock(8, 8), bn2=nn.BatchNorm2d(8, affine=False)),
    "one batch norm twice": lambda: sharing_a_norm(BasicBlock(8, 8)),
    "and only then": lambda: BasicBlock(
        8, 8, downsample=nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    ),
    "padding_mode 'reflect'": lambda: nn.Sequential(*conv_bn_relu(padding_mode="reflect")),
    "follows no Conv2d": lambda: GatedBlock(8, 8),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_anything_extra_is_left_alone_with_its_reason(reason):
    odd = LEFT_ALONE[reason]()
    model = randomized(nn.Sequential(BasicBlock(8, 8), odd, BasicBlock(8, 8)))
    fused = assert_means_the_same(model, images(size=6, channels=8))
    assert type(fused[1]).__name__ == type(odd).__name__
    assert list(report(fused).fused) == ["0", "2"]
    assert re.search(f"\n  1[.\\w]*: .*{reason}", str(report(fused)))


@pytest.mark.parametrize("path", ["0.0", "0.2", "0.3", "1", "1.0", "1.1.bn2", "1.1.downsample"])
def test_a_hook_added_later_is_honoured(path):
    model = small_network()
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        step(each, x)
    assert_same(step(hooked(fused, path), x), step(hooked(model, path), x))


def test_a_call_that_falls_back_is_reported(caplog):
    fused = hooked(fused_copy(small_network()), "1.1.bn2")
    fused(images())
    assert "bn2 has hooks" in report(fused).fallbacks["1.1"]
    assert "bn2 has hooks" in report(fused).left_alone["1.1"]
    assert "1.1 ran in PyTorch" in caplog.text


def test_hooks_on_all_modules_see_every_convolution():
    fused, seen = fused_copy(small_network()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fused(images())
    assert seen.count(nn.Conv2d) == 7


def test_later_changes_to_modules_are_followed():
    model = small_network()
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        step(each, x)
        each[0][0].stride = (2, 2)
        each[0][1].momentum = 0.7
        each[1][0].relu = nn.Tanh()
    assert_same(step(fused, x), step(model, x))


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 6), ({"block": "BasicBlock"}, 6), ({"stem_type": "deep", "stem_width": 8, "avg_down": True}, 3)],
)
def test_timm_resnets(options, count):
    fused = assert_means_the_same(small_timm(**options).double(), images(size=64).double())
    assert_really_fused(fused)
    assert len(report(fused).fused) == count
    assert fused.forward_features(images(size=64).double()).is_contiguous()


class DoubledWhenCalled(BasicBlock):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_block_with_a_call_of_its_own_is_called():
    model = randomized(nn.Sequential(BasicBlock(8, 8), DoubledWhenCalled(8, 8)))
    assert_really_fused(assert_means_the_same(model, images(size=6, channels=8)))


@pytest.mark.parametrize("before_fusing", [False, True])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (TimmBlock, "forward"),
        (timm.models.ResNet, "forward_features"),
        (nn.Sequential, "forward"),
        (nn.Conv2d, "forward"),
        (nn.Conv2d, "_conv_forward"),
        (nn.BatchNorm2d, "forward"),
        (nn.ReLU, "forward"),
        (nn.MaxPool2d, "forward"),
    ],
)
def test_a_patched_class_is_honoured(kind, name, before_fusing, monkeypatch):
    model, x = small_timm("BasicBlock").double().eval(), images(n=2, size=32).double()
    fused, original = fused_copy(model), getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda self, x, *rest: original(self, x + 1, *rest))
    if before_fusing:
        fused = fused_copy(model)
    torch.testing.assert_close(fused(x), model(x))
    assert f"{kind.__name__}.{name} has been replaced" in str(report(fused))


def test_a_wrapper_of_a_fused_forward_survives_unfuse():
    model, x = small_network()[0], images()
    fused = fused_copy(model)
    inner = fused.forward
    fused.forward = lambda x: 2 * inner(x)
    assert torch.equal(unfuse(fused)(x), 2 * model(x))


def test_a_momentum_in_a_tensor_is_followed():
    model, x = small_network()[0], images()
    model[1].momentum = torch.tensor(0.25)
    fused = fused_copy(model)
    for each in (model, fused):
        each(x)
        each[1].momentum.mul_(2)
    assert_same(step(fused, x), step(model, x))


def test_running_statistics_that_are_learned_get_their_gradients():
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 1), torchvision.ops.FrozenBatchNorm2d(8)))
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        each[1].running_var.requires_grad_()
        step(each, x)
    torch.testing.assert_close(fused[1].running_var.grad, model[1].running_var.grad)


def test_twinfuses_layers_take_the_options_wherever_they_are():
    block = changed(BasicBlock(8, 8), conv1=twinfuse.torch.ConvBias(8, 8, 1))
    model = nn.Sequential(nn.Conv2d(3, 8, 1), twinfuse.torch.BatchNorm(8), block)
    fuse(model, check_every=1)(images())
    found = report(model)
    assert list(found.fused) == ["1", "2.conv1"]
    assert list(found.left_alone) == ["2"]
    assert model[1]._twinfuse_session.options.check_every == 1
    assert block.conv1._twinfuse_session is model[1]._twinfuse_session


class ViewedFlat(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


@pytest.mark.parametrize("path", ["maxpool", "layer1", "layer2.0", "layer2.0.conv2"])
def test_hooks_and_unknown_modules_in_a_resnet_get_pytorchs_layout(path):
    model, x = small_timm().double().eval(), images(n=2, size=32).double()
    with_hook, with_module = fused_copy(model), fused_copy(model)
    with_hook.get_submodule(path).register_forward_hook(lambda module, inputs, y: ViewedFlat()(y))
    with_module.set_submodule(path, nn.Sequential(with_module.get_submodule(path), ViewedFlat()))
    for each in (with_hook, with_module):
        torch.testing.assert_close(each(x), model(x))


def test_the_children_of_a_stem_still_work_alone():
    model, x = torchvision.models.resnet18(), images()
    assert torch.equal(fused_copy(model).conv1(x), model.conv1(x))


def test_a_slice_of_a_fused_sequential_works():
    model, x = small_network(), images()
    torch.testing.assert_close(fused_copy(model)[0][:2](x), model[0][:2](x))


TRACERS = {
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "jit": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_record_plain_pytorch(tracer):
    model = small_timm().eval()
    fused, x = fused_copy(model), images(size=32)
    torch.testing.assert_close(TRACERS[tracer](fused, images(size=32))(x), model(x))
    assert not report(fused).plans


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_is_a_clear_error():
    fused = fused_copy(small_network())
    with pytest.raises(twinfuse.Error, match="torch.jit.script cannot.*unfuse"):
        torch.jit.script(fused)
    torch.jit.script(unfuse(fused))


def test_function_transforms_run_in_pytorch():
    model, x = small_network().eval(), images()
    gradients = [
        torch.func.grad(lambda x, each=each: each(x).sum())(x) for each in (fused_copy(model), model)
    ]
    torch.testing.assert_close(*gradients)


def test_a_model_can_be_fused_before_it_has_memory():
    model, x = small_network(), images()
    fused = fuse(copy.deepcopy(model).to("meta"))
    assert fused(x.to("meta")).shape == (4, 5)
    fused.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_same(step(fused, x), step(model, x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cudnn"}, "use one of auto, legacy"),
        ({"check_every": -1}, "check_every is -1"),
        ({"check_every": 0.5}, "check_every is 0.5"),
        ({"on_mismatch": "ignore"}, "use one of stop"),
        ({"plant_fault": "typo"}, "use one of border-row"),
        ({"plant_fault": "border-row:layer9"}, "layer9"),
        ({"plant_fault": "border-row:4"}, "nothing to fuse"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = small_network()
    with pytest.raises(twinfuse.InvalidArgumentError, match=message):
        fuse(model, **options)
    assert not report(model).fused


def test_only_a_module_can_be_fused():
    with pytest.raises(twinfuse.InvalidArgumentError, match="must be a torch.nn.Module"):
        fuse(small_network().state_dict())
