"""The layers as modules, against PyTorch's functions."""

import copy

import pytest
import torch
import torchvision
from support import assert_really_fused, assert_same, fused_copy, randomized, step
from torch import nn
from torch.nn import functional

import twinfuse
import twinfuse.torch as layers

IMAGE = (4, 8, 7, 9)


def scaled_conv_bias(layer, x, z):
    product = functional.conv2d(x, layer.conv.weight, padding=1)
    return (0.5 * product - 2 * z + layer.conv.bias[:, None, None]).relu()


def as_torchvision(kind):
    def forward(block, x):
        block.relu = nn.ReLU()
        return kind.forward(block, x)

    return forward


# A layer, its inputs' shapes, and its definition.
CASES = {
    "ConvBn": (
        lambda: layers.ConvBn(8, 5, (1, 3), stride=2, bias=True),
        [IMAGE],
        lambda m, x: m.bn(m.conv(x)),
    ),
    "ConvBn with z": (
        lambda: layers.ConvBn(8, 8, 3, padding=1, relu=True, momentum=0.5),
        [IMAGE, IMAGE],
        lambda m, x, z: (m.bn(m.conv(x)) + z).relu(),
    ),
    "BatchNorm": (
        lambda: layers.BatchNorm(8, relu=True),
        [IMAGE, IMAGE],
        lambda m, x, z: (m.bn(x) + z).relu(),
    ),
    "ConvBias": (
        lambda: layers.ConvBias(8, 8, 3, padding=1, relu=True, alpha1=0.5, alpha2=-2),
        [IMAGE, IMAGE],
        scaled_conv_bias,
    ),
    "BasicBlock": (
        lambda: layers.BasicBlock(8),
        [IMAGE],
        as_torchvision(torchvision.models.resnet.BasicBlock),
    ),
    "Bottleneck": (
        lambda: layers.Bottleneck(8, 4, stride=2, groups=2),
        [IMAGE],
        as_torchvision(torchvision.models.resnet.Bottleneck),
    ),
    "Bias": (lambda: layers.Bias(8, relu=True), [IMAGE], lambda m, x: (x + m.bias[:, None, None]).relu()),
    "LayerNorm": (
        lambda: layers.LayerNorm(9, eps=0.1),
        [(2, 3, 9)],
        lambda m, x: functional.layer_norm(x, [9], m.weight, m.bias, 0.1),
    ),
    "Linear": (lambda: layers.Linear(9, 4), [(2, 3, 9)], lambda m, x: x @ m.weight.T + m.bias),
    "Linear, one row": (lambda: layers.Linear(9, 4, bias=False), [(9,)], lambda m, x: m.weight @ x),
    "MaxPool": (
        lambda: layers.MaxPool(3, stride=2, padding=1),
        [IMAGE],
        lambda m, x: functional.max_pool2d(x, 3, 2, 1),
    ),
    "GlobalAvgPool": (layers.GlobalAvgPool, [IMAGE], lambda m, x: functional.adaptive_avg_pool2d(x, 1)),
}


@pytest.mark.parametrize("in_pytorch", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_layer_computes_its_definition(name, in_pytorch, device):
    make, shapes, definition = CASES[name]
    plain = randomized(make()).to(device)
    for each in plain.parameters(recurse=False):
        nn.init.normal_(each)
    layer, inputs = fused_copy(plain), [torch.randn(shape, device=device) for shape in shapes]
    expected = step(plain, *inputs, forward=lambda *inputs: definition(plain, *inputs))
    if in_pytorch:
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert_same(step(layer, *inputs), expected)
        assert not layers.report(layer).plans
    else:
        assert_same(step(layer, *inputs), expected)
        assert_really_fused(layer)


def test_a_layer_needs_no_call_of_fuse():
    assert "Twinfuse" in layers.BasicBlock(8)(torch.randn(IMAGE)).grad_fn.name()


def test_blocks_load_torchvisions_checkpoints():
    theirs = randomized(torchvision.models.resnet50().layer1[:2])
    ours = layers.fuse(nn.Sequential(layers.Bottleneck(64, 64), layers.Bottleneck(256, 64)))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 64, 4, 4)
    assert_same(step(ours, x), step(theirs, x))
    assert list(layers.report(ours).plans) == ["0.conv1"]


def test_the_residual_may_be_the_input(device):
    layer, x = layers.BatchNorm(8).to(device), torch.randn(IMAGE, device=device)
    plain = copy.deepcopy(layer)
    assert_same(
        step(layer, x, forward=lambda x: layer(x, x)), step(plain, x, forward=lambda x: plain.bn(x) + x)
    )


@pytest.mark.parametrize("shape", [(8,), (1, 8, 1, 1)])
def test_a_residual_of_another_shape_is_an_error(shape):
    with pytest.raises(twinfuse.InvalidArgumentError, match=" z has "):
        layers.BatchNorm(8)(torch.randn(IMAGE), torch.randn(shape))


def test_a_fault_in_a_layer_with_a_residual_has_its_path():
    model = nn.ModuleDict({"tail": layers.ConvBn(8, 8, 1)})
    layers.fuse(model, check_every=1, plant_fault="border-row:tail")
    with pytest.raises(twinfuse.MismatchError, match=r"in layer tail\.conv,"):
        model["tail"](torch.randn(IMAGE), torch.randn(IMAGE))
