"""What a program does to a fused model between its calls, and to the results afterwards."""

import copy

import pytest
import torch
from support import (
    assert_means_the_same,
    assert_same,
    conv_bn_relu,
    fused_copy,
    images,
    norms_in_pytorch,
    randomized,
    small_network,
    step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock

from twinfuse.torch import report


def change_class(model):
    model[0][2].__class__ = nn.SiLU


CHANGES = {
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "thawed": lambda model: model.requires_grad_(True),
    "frozen": lambda model: model[1][1].requires_grad_(False),
    "new data": lambda model: setattr(model[0][0].weight, "data", model[0][0].weight.data.transpose(2, 3)),
    "class": change_class,
    "scripted child": lambda model: model[0].append(
        getattr(torch.jit, "script", lambda each: each)(nn.Tanh())
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_call_takes_effect(name):
    model, x = small_network(), images()
    model[:2].requires_grad_(False)
    model[1][1].requires_grad_(True)
    fused = assert_means_the_same(model, x)
    for each in (fused, model):
        CHANGES[name](each)
        each.zero_grad()
    assert_same(step(fused, x), step(model, x))


def test_a_shallow_copy_has_its_own_children():
    model, x = nn.Sequential(*conv_bn_relu(3)), images()
    other = copy.copy(fused := fused_copy(model))
    other._modules = {**other._modules, "2": nn.Tanh()}
    torch.testing.assert_close((other(x), fused(x)), (model[:2](x).tanh(), model(x)))


def test_a_new_sequential_leaves_an_unfused_member_unfused():
    fused, head, x = fused_copy(small_network()), BasicBlock(8, 8), images()
    for members in ([fused[0], head], [nn.BatchNorm2d(3), fused[0]]):
        assert norms_in_pytorch(lambda members=members: nn.Sequential(*members)(x)) == (
            2 if head in members else 1
        )


class Pair(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.compute = compute
        self.a, self.b = (nn.Sequential(*conv_bn_relu(3, 3)[:2]) for _ in range(2))
        randomized(self)

    def forward(self, x):
        return self.compute(self, x)


def feature_and_result(m, x):
    feature = m.a(x).relu()
    return feature, m.b(feature)


def gradient_of_a_feature(model, x):
    feature, y = model(x)
    return torch.autograd.grad(y.square().sum() + feature.sum(), feature)


def backward_for_each(model, x):
    for y in model(x):
        y.square().sum().backward()
    return [each.grad for each in model.parameters()]


def input_changed_afterwards(model, x):
    x = x.requires_grad_() * 1
    x += model(x)
    return torch.autograd.grad(x.square().sum(), list(model.parameters()))


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (model(x + 1000.3) - x).mean()


def has_gradient(model, x):
    return model(x).requires_grad


USES = {
    "gradient of a feature": (feature_and_result, gradient_of_a_feature),
    "two backward passes": (lambda m, x: (m.a(x), m.b(x)), backward_for_each),
    "input of a ReLU changes": (lambda m, x: m.b(m.a(x.relu())), input_changed_afterwards),
    "input of a sigmoid changes": (lambda m, x: m.b(m.a(x.sigmoid())), input_changed_afterwards),
    "wide residual": (lambda m, x: x + 0 * m.a(x), under_autocast),
    "reentrant checkpoint": (lambda m, x: checkpoint(m.a, x, use_reentrant=True), has_gradient),
    "keywords": (lambda m, x: torch.split(tensor=m.a(x), split_size_or_sections=1, dim=1)[1], has_gradient),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", USES)
def test_a_region_does_not_show(name):
    compute, use = USES[name]
    model, x = Pair(compute), images()
    fused = fused_copy(model)
    torch.testing.assert_close(use(fused, x.clone()), use(model, x.clone()), rtol=1e-4, atol=1e-3)
    assert "a.1" in report(fused).fused and report(fused).plans


def test_a_norm_that_is_fused_at_one_call_and_not_at_another():
    norm = nn.BatchNorm1d(3)
    fused = fused_copy(nn.Sequential(nn.Flatten(2), norm, nn.AdaptiveAvgPool1d(1), nn.Flatten(), norm))
    fused(images())
    assert "3 dimensions" in report(fused).fallbacks["1"]


def test_an_instance_norm_is_no_batch_norm():
    assert report(fused_copy(nn.Sequential(*conv_bn_relu(), nn.InstanceNorm2d(8)))).norms == 1


class Breaking(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def test_a_graph_break_under_someone_elses_compiler():
    model, x = nn.Sequential(*conv_bn_relu(3), Breaking(), *conv_bn_relu()), images()
    fused = fused_copy(model)
    compiled = torch.compile(fused, backend="aot_eager")
    assert_same(step(fused, x, forward=compiled), step(model, x))
    assert list(report(fused).plans) == ["0", "4"]


def test_a_compiled_call_that_dynamo_passes_over():
    model, x = small_network().eval(), images()
    fused = fused_copy(model)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(torch.compile(fused, backend="aot_eager")(x), model(x))


def test_a_hook_does_not_stop_a_later_whole_graph():
    fused, x = fused_copy(small_network()).eval(), images()
    fused[0][0].register_forward_hook(lambda module, inputs, y: y + 1)
    torch.testing.assert_close(fused(x), torch.compile(fused, backend="aot_eager", fullgraph=True)(x))
