"""Inputs with large flat areas, where every element rounds the same way. No check runs."""

import copy
import itertools
import math

import pytest
import torch
from support import MULTIPLE, assert_really_fused, fused_copy
from torch import nn
from torchvision.models import resnet


def conv_bn(c, k, r, stride=1):
    return [nn.Conv2d(c, k, r, stride, r // 2, bias=False), nn.BatchNorm2d(k)]


def projected(block, c, width, stride):
    return block(c, width, stride, nn.Sequential(*conv_bn(c, width * block.expansion, 1, stride)))


# The input's channels, and the model.
LAYERS = {
    "1x1": (64, lambda: conv_bn(64, 64, 1)),
    "1x1-wide": (64, lambda: conv_bn(64, 256, 1)),
    "3x3": (64, lambda: conv_bn(64, 64, 3)),
    "strided": (64, lambda: conv_bn(64, 128, 3, 2)),
    "stem": (3, lambda: conv_bn(3, 64, 7, 2)),
    "pooled-stem": (3, lambda: [*conv_bn(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]),
    "basic": (64, lambda: [resnet.BasicBlock(64, 64)]),
    "basic-projected": (64, lambda: [projected(resnet.BasicBlock, 64, 128, 2)]),
    "bottleneck": (256, lambda: [resnet.Bottleneck(256, 64)]),
    "bottleneck-projected": (64, lambda: [projected(resnet.Bottleneck, 64, 64, 1)]),
}


def with_patch(shape, size):
    x = torch.ones(shape)
    x[:, :, :4, :4] += size * torch.randn_like(x[:, :, :4, :4])
    return x


def page(shape):
    """White, with two lines of black strokes."""
    x = torch.full(shape, 2.3)
    for top in (3, 9):
        line = x[:, :, top : top + 2, 2:-2]
        line.masked_fill_(torch.rand_like(line[:, :1]) < 0.3, -2.1)
    return x


INPUTS = {
    "loud-patch": lambda shape: with_patch(shape, 3.5),
    "faint-patch": lambda shape: with_patch(shape, 0.5),
    "page": page,
    "constant": lambda shape: torch.full(shape, 5.0),
    "zeros": torch.zeros,
}


def move_flat_areas_off_the_edge(model, x):
    """Shifts each bias so that few of its ReLU's inputs are near zero.

    A whole flat area can round to the other side of zero, in either model. That outweighs all the rounding.
    """
    norms = [
        m for name, m in model.named_modules() if isinstance(m, nn.BatchNorm2d) and "downsample" not in name
    ]
    shifts = torch.linspace(-0.4, 0.4, 9, device=x.device)
    for i, norm in enumerate(norms):
        inputs, probe = [], copy.deepcopy(model)
        for relu in (m for m in probe.modules() if isinstance(m, nn.ReLU)):
            relu.register_forward_pre_hook(lambda _, args, seen=inputs: seen.append(args[0].detach().clone()))
        probe(x.float())
        if inputs:
            near = torch.stack([((inputs[i] + shift).abs() < 0.05).sum((0, 2, 3)) for shift in shifts])
            norm.bias.data += shifts[near.argmin(0)]


def in_f64(model, y=None):
    """With `y`, the last ReLU decides as it did there. One other decision can outweigh all the rounding."""
    model = copy.deepcopy(model).double()
    block = model[-1]
    if y is not None and hasattr(block, "relu"):
        calls = itertools.count(1)
        last = 3 if isinstance(block, resnet.Bottleneck) else 2
        block.relu.inplace = False
        block.relu.register_forward_hook(
            lambda _, args, out: args[0] * (y > 0) if next(calls) == last else out
        )
    return model


def results(model, x, dy):
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, dy.dtype, enabled=x.dtype == dy.dtype):
        y = model(x)
    y.backward(dy.to(y.dtype))
    gradients = {name: each.grad for name, each in model.named_parameters()}
    statistics = {name: each for name, each in model.named_buffers() if each.is_floating_point()}
    return {"y": y.detach(), "dx": x.grad, **gradients, **statistics}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
@pytest.mark.parametrize("data", INPUTS)
@pytest.mark.parametrize("layer", LAYERS)
def test_as_exact_as_pytorch(device, layer, data, dtype):
    channels, build = LAYERS[layer]
    model = nn.Sequential(*build())
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.bias)
    model = model.to(dtype).float().to(device, memory_format=torch.channels_last)
    n, side = (32, 56) if device.type == "cuda" else (2, 16)
    x = INPUTS[data]((n, channels, side, side)).to(device, dtype, memory_format=torch.channels_last)
    move_flat_areas_off_the_edge(model, x)
    shape = copy.deepcopy(model)(x.float()).shape
    # Each norm of a constant multiplies the gradient by 316, and f16 has to hold the result.
    size = 2**-14 if data in ("constant", "zeros") else 2**-6
    dy = (size * (torch.randn(*shape[:2], 1, 1) + torch.randn(shape))).to(device, dtype)

    fused = fused_copy(model)
    exact = results(in_f64(model), x.double(), dy)

    def errors(tested):
        found = results(tested, x, dy)
        right = {**results(in_f64(model, found["y"]), x.double(), dy), "y": exact["y"]}
        return {name: (found[name].double() - right[name]).norm().item() for name in exact}

    ours, theirs = errors(fused), errors(copy.deepcopy(model))
    assert_really_fused(fused)
    too_far = {}
    for name, right in exact.items():
        # A norm's weight can have a gradient of zero, so its roundings are those of its bias's.
        scale = max(right.norm(), exact.get(name.replace("weight", "bias"), right).norm() / 10).item()
        limit = MULTIPLE * theirs[name] + torch.finfo(dtype).eps * scale
        if math.isfinite(theirs[name]) and not ours[name] <= limit:
            too_far[name] = f"{ours[name]:.2g}, in PyTorch {theirs[name]:.2g}, of {scale:.2g}"
    assert not too_far, too_far
