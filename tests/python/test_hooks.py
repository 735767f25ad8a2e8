"""Hooks, patches and other ways into a fused model's forward."""

import pytest
import torch
from support import (
    assert_means_the_same,
    assert_really_fused,
    assert_same,
    conv_bn_relu,
    fused_copy,
    hooked,
    images,
    norms_in_pytorch,
    randomized,
    small_network,
    step,
)
from timm.models.resnet import BasicBlock as TimmBlock
from torch import nn
from torchvision.models.resnet import BasicBlock

from twinfuse.torch import report, unfuse


@pytest.mark.parametrize("path", ["0.0", "0.2", "0.3", "1", "1.0", "1.1.bn2", "1.1.downsample"])
def test_a_hook_added_later_is_honoured(path):
    model = small_network()
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        step(each, x)
    assert_same(step(hooked(fused, path), x), step(hooked(model, path), x))


def test_a_hook_that_comes_and_goes():
    fused, x, seen = fused_copy(small_network()), images(), []
    fused(x)
    with fused[1][1].bn2.register_forward_hook(lambda module, inputs, y: seen.append(y)):
        assert [norms_in_pytorch(lambda: fused(x)) for _ in range(2)] == [1, 1]
        assert "it has hooks" in report(fused).left_alone["1.1.bn2"]
    assert norms_in_pytorch(lambda: fused(x)) == 0 and len(seen) == 4


def test_backward_hooks_fire():
    model, x = small_network(), images()
    fused, seen = fused_copy(model), []
    for each in (fused, model):
        each[1][0].register_full_backward_hook(lambda module, dx, dy: seen.append((dx, dy)))
        step(each, x)
    torch.testing.assert_close(*seen)
    assert_really_fused(fused)


def test_hooks_on_all_modules_see_every_convolution():
    fused, seen = fused_copy(small_network()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fused(images())
    assert seen.count(nn.Conv2d) == 7
    assert set(report(fused).left_alone.values()) == {"there are hooks on all modules"}


def test_later_changes_to_modules_are_followed():
    model = small_network()
    fused, x = fused_copy(model), images()
    for each in (model, fused):
        step(each, x)
        each[0][0].stride = (2, 2)
        each[0][1].momentum = 0.7
        each[1][0].relu = nn.Tanh()
    assert_same(step(fused, x), step(model, x))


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
        (nn.Sequential, "forward"),
        (nn.Conv2d, "forward"),
        (nn.Conv2d, "_conv_forward"),
        (nn.BatchNorm2d, "forward"),
        (nn.ReLU, "forward"),
        (nn.MaxPool2d, "forward"),
    ],
)
def test_a_patched_class_is_honoured(kind, name, before_fusing, monkeypatch):
    model = nn.Sequential(*conv_bn_relu(3), nn.MaxPool2d(2), TimmBlock(8, 8)).double().eval()
    x = images(n=2, size=8).double()
    fused, original = fused_copy(model), getattr(kind, name)
    if not before_fusing:
        fused(x)
    monkeypatch.setattr(kind, name, lambda self, x, *rest: original(self, x + 1, *rest))
    if before_fusing:
        fused = fused_copy(model)
    torch.testing.assert_close(fused(x), model(x))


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


class ViewedFlat(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


@pytest.mark.parametrize("path", ["0.3", "1.0", "1.1.conv2"])
def test_hooks_and_unknown_modules_get_pytorchs_layout(path):
    model, x = small_network().eval(), images()
    with_hook, with_module = fused_copy(model), fused_copy(model)
    with_hook.get_submodule(path).register_forward_hook(lambda module, inputs, y: ViewedFlat()(y))
    with_module.set_submodule(path, nn.Sequential(with_module.get_submodule(path), ViewedFlat()))
    for each in (with_hook, with_module):
        torch.testing.assert_close(each(x), model(x))
