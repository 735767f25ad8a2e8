"""Small models, and the comparison of a fused step with an unfused one."""

import copy
import math
import random
import statistics

import numpy as np
import torch
import torchvision
from torch import nn

import twinfuse.torch

OLDEST = torch.__version__ < "2.8"
# The fused error against f64 may be this many times the unfused model's own.
MULTIPLE = 4
# ReLUs that turn have moved a whole network's f32 gradients by up to 1.3e-2.
MOST_FROM_RELUS = 0.1


def randomized(model):
    """Fresh norms are the identity or zero, which would hide a mix-up among their tensors."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None and module.weight is not None:
            with torch.no_grad():
                module.weight.uniform_(0.5, 1.5)
                module.running_var.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.2)
                module.running_mean.normal_(0, 0.2)
    return model


def conv_bn_relu(in_channels=8, out_channels=8, **options):
    conv = nn.Conv2d(in_channels, out_channels, 3, **{"padding": 1, "bias": False, **options})
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def small_network():
    """A stem, torchvision's two blocks, and a head."""
    resnet = torchvision.models.resnet
    projection = nn.Sequential(resnet.conv1x1(8, 32, 2), nn.BatchNorm2d(32))
    stem = nn.Sequential(*conv_bn_relu(3), nn.MaxPool2d(3, 2, 1))
    blocks = nn.Sequential(resnet.BasicBlock(8, 8), resnet.Bottleneck(8, 8, 2, projection))
    return randomized(nn.Sequential(stem, blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)))


def small_timm(block="Bottleneck", **options):
    from timm.models import resnet  # The other tests also run where timm is missing.

    network = resnet.ResNet(getattr(resnet, block), (2, 1, 1, 1), 5, channels=(8, 16, 16, 24), **options)
    return randomized(network)


def images(device="cpu", n=4, size=16, channels=3):
    return torch.randn(n, channels, size, size).to(device)


def fused_copy(model, **options):
    return twinfuse.torch.fuse(copy.deepcopy(model), **options)


def weighted_sum(y):
    """A loss that gives each element another gradient."""
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.device)
    return (y * weights).sum()


def state_after_step(model):
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"gradients": gradients, "buffers": dict(model.named_buffers())}


def step(model, *inputs, autocast=None, forward=None):
    """Returns groups of named tensors."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        y = (model if forward is None else forward)(*inputs)
    outputs = dict(y) if isinstance(y, dict) else {"y": y} if torch.is_tensor(y) else dict(enumerate(y))
    sum(weighted_sum(each) for each in outputs.values()).backward()
    input_gradients = {i: each.grad for i, each in enumerate(inputs) if each.grad is not None}
    return {"outputs": outputs, "input gradients": input_gradients, **state_after_step(model)}


def assert_same(ours, theirs):
    """For results in f32 of a few layers."""
    assert ours.keys() == theirs.keys()
    for group in theirs:
        assert ours[group].keys() == theirs[group].keys()
        largest = max((each.abs().max().item() for each in theirs[group].values()), default=0)
        torch.testing.assert_close(ours[group], theirs[group], rtol=1e-4, atol=1e-5 * largest)


def seeded_step(model, *inputs, **options):
    torch.manual_seed(2)
    random.seed(2)
    np.random.seed(2)
    return step(model, *inputs, **options)


def assert_means_the_same(model, *inputs, steps=1, **options):
    """Returns the fused copy."""
    fused = fused_copy(model, **options)
    for _ in range(steps):
        assert_same(seeded_step(fused, *inputs), seeded_step(model, *inputs))
    return fused


def norms_in_pytorch(call):
    """How many batch norms PyTorch's profiler sees, whatever the report says. Tracing is over by then."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        call()
    return sum(each.name == "aten::batch_norm" for each in profile.events())


def assert_really_fused(model):
    report = twinfuse.torch.report(model)
    assert report.fused and report.plans and not report.fallbacks and not report.left_alone, str(report)


def error(tensors, exact):
    """Relative, in the norm over all floating-point tensors."""
    assert tensors.keys() == exact.keys()
    pairs = [(tensors[name], each) for name, each in exact.items() if each.is_floating_point()]
    squares = sum((a.double() - b).norm().square() for a, b in pairs)
    return (squares / sum(b.norm().square() for _, b in pairs)).sqrt().item()


def errors_against_f64(model, batches, autocast=None):
    """By group, the fused and the unfused model's errors: one for each batch, all from the same state."""
    fused, plain, wide = fused_copy(model), copy.deepcopy(model), copy.deepcopy(model).double()
    errors = {}
    for x in batches:
        for each in (fused, plain, wide):
            each.load_state_dict(model.state_dict())
            each.zero_grad()
        exact = step(wide, x.double())
        for side, each in enumerate((fused, plain)):
            for group, tensors in step(each, x, autocast=autocast).items():
                errors.setdefault(group, ([], []))[side].append(error(tensors, exact[group]))
    assert_really_fused(fused)
    return errors


def assert_as_exact(errors):
    """A ReLU whose input rounds to the other side of zero raises a gradient's error a thousandfold.

    That strikes either model on some batches, whereas a fault shows on all of them. So for gradients, the
    fused model's best batch is held against the unfused model's worst, and the others against a fixed bound.
    That is coarse for a deep network, whose plans test_pretrained.py therefore also tests one by one.
    """
    for group, (ours, theirs) in errors.items():
        print(f"{group}: fused {statistics.median(ours):.1e}, unfused {statistics.median(theirs):.1e}")
        assert all(math.isfinite(each) for each in ours + theirs)
        pairs = [(min(ours), max(theirs))] if "gradients" in group else zip(ours, theirs, strict=True)
        assert all(a <= MULTIPLE * b for a, b in pairs), (group, ours, theirs)
        assert max(ours) <= max(MOST_FROM_RELUS, MULTIPLE * max(theirs)), (group, ours, theirs)


def hooked(block, name):
    block.get_submodule(name).register_forward_hook(lambda module, inputs, y: y * 2)
    return block
