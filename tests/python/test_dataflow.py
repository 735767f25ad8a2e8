"""Forwards written by hand: what a region takes, and that views and in-place operators keep their meaning."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import assert_means_the_same, assert_same, fused_copy, images, randomized, seeded_step, step
from torch import nn
from torchvision.models.shufflenetv2 import channel_shuffle
from torchvision.ops import FrozenBatchNorm2d, stochastic_depth

from twinfuse.torch import report


class Between(nn.Module):
    """`middle(self, x, y)` lies between two pairs of a convolution and a norm. It keeps the 8 channels."""

    def __init__(self, middle):
        super().__init__()
        self.middle = middle
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8)) for _ in range(2)
        )
        self.conv, self.linear = nn.Conv2d(8, 8, 1), nn.Linear(8, 8)
        self.up = nn.ConvTranspose2d(8, 8, 3, 2, 1, output_padding=1, groups=2)
        self.gamma = nn.Parameter(torch.randn(8, 1, 1))
        randomized(self)

    def forward(self, x):
        return self.second(self.middle(self, x, self.first(x)))


def excited(m, x, y):
    n, c, _, _ = y.size()
    return y * m.linear(F.adaptive_avg_pool2d(y, 1).view(n, c)).sigmoid().view(n, c, 1, 1).expand_as(y)


def dropped_path(m, x, y):
    mask = (0.6 + torch.rand((y.shape[0], 1, 1, 1), dtype=y.dtype, device=y.device)).floor_()
    return x + y.div(0.6) * mask


def in_place_statements(m, x, y):
    before = m.conv(y + x)
    y += x
    y.relu_()
    return y + before


def swapped_halves(m, x, y):
    a, b = y.chunk(2, 1)
    return channel_shuffle(torch.cat([b.relu(), a], dim=1), 2)


WHOLE = {
    "activations": lambda m, x, y: F.hardsigmoid(F.hardswish(F.mish(F.silu(F.leaky_relu(y, 0.2))))),
    "more activations": lambda m, x, y: torch.sigmoid(F.gelu(F.gelu(F.relu6(4 * y)), approximate="tanh")),
    "sum with alpha": lambda m, x, y: torch.add(x, y, alpha=-0.5),
    "sum of a list": lambda m, x, y: sum([y, x, y]),
    "layer scale": lambda m, x, y: x + m.gamma * y + m.gamma[None],
    "squeeze-excite": excited,
    "squeeze-excite by mean": lambda m, x, y: m.conv(y.mean((-1, -2))[:, :, None, None]).sigmoid() * y,
    "drop path": dropped_path,
    "stochastic depth": lambda m, x, y: x + stochastic_depth(y, 0.4, "row"),
    "idle dropout": lambda m, x, y: F.relu(F.dropout(y, 0.5, training=False), inplace=True),
    "gate": lambda m, x, y: y * m.conv(x).sigmoid(),
    "in place": in_place_statements,
    "shuffle": swapped_halves,
    "slices": lambda m, x, y: torch.cat([y[:, 5:], x.narrow(1, 1, 2), *y.split([3, 5], 1)[:1]], 1),
    "pools": lambda m, x, y: F.avg_pool2d(
        F.max_pool2d(y, 3, 2, ceil_mode=True), 3, 1, 1, count_include_pad=False
    ),
    "padding": lambda m, x, y: F.pad(y, (0, 1, 2, 0)),
    "transposed": lambda m, x, y: m.up(y) + F.interpolate(y, scale_factor=2),
    "resized": lambda m, x, y: x + F.interpolate(F.avg_pool2d(y, 2), x.shape[2:], mode="bilinear"),
    "computed weights": lambda m, x, y: F.conv2d(y, m.conv.weight - m.conv.weight.mean(1, keepdim=True)),
    "one convolution twice": lambda m, x, y: m.conv(m.conv(y).relu()),
}


def bypassed(m, x, y):
    kept, rest = y.chunk(2, 1)
    return torch.cat([kept, rest.sigmoid().relu()], 1)


def test_the_parts_of_a_split_stand_together(device):
    fused = fused_copy(Between(bypassed).to(device))
    fused(images(device, 4, 8, channels=8))
    nodes = report(fused).plans["first.0"].splitlines()[0].split("; ")
    first, second = (place for place, node in enumerate(nodes) if node.startswith("slice"))
    assert second == first + 1


@pytest.mark.parametrize("name", WHOLE)
def test_it_is_one_region_at_any_size(name, device):
    model = Between(WHOLE[name]).to(device)
    fused = fused_copy(model, check_every=2)
    # From the second size on, the graph has symbols.
    for n, size in ((4, 8), (3, 11), (5, 6)):
        x = images(device, n, size, channels=8)
        assert_same(seeded_step(fused, x), seeded_step(model, x))
    assert list(report(fused).plans) == ["first.0"] and not report(fused).fallbacks


def changed_through_a_view(m, x, y):
    y[:, :4].mul_(2)
    return y


def view_of_what_changes_later(m, x, y):
    part = y[:, :4]
    y.relu_()
    return torch.cat([part, part], 1)


def assigned(m, x, y):
    y[:, 0] = 0
    return y


def reshaped_in_place(m, x, y):
    y = y + x
    y.transpose_(2, 3)
    return F.pad(y, (1, 0, 0, 0))


def weight_changed_between(m, x, y):
    y = F.conv2d(y.detach(), weight := m.conv.weight.detach().clone())
    weight.mul_(2)
    return y + F.conv2d(x.detach(), weight)


def without_gradient_for_a_while(m, x, y):
    with torch.no_grad():
        gate = y.sigmoid()
    return y * gate


def input_changed_in_place(m, x, y):
    other = x.tanh() * 1
    other += y
    return other.relu_() + other


SPLIT = {
    "through a view": changed_through_a_view,
    "view of what changes": view_of_what_changes_later,
    "assigned": assigned,
    "reshaped in place": reshaped_in_place,
    "weight changed": weight_changed_between,
    "no_grad": without_gradient_for_a_while,
    "outside operand in place": input_changed_in_place,
    "dropout": lambda m, x, y: F.dropout2d(F.dropout(y, 0.3), 0.3),
    "spatial attention": lambda m, x, y: y * y.mean(1, keepdim=True).sigmoid(),
    "broadcast sum": lambda m, x, y: y + y.mean((2, 3), keepdim=True),
    "expanded sum": lambda m, x, y: y + y.mean((2, 3), keepdim=True).expand_as(y),
    "along the batch": lambda m, x, y: torch.cat([y, x]),
    "cropped": lambda m, x, y: y[:, :, 1:, ::2],
    "negative padding": lambda m, x, y: F.pad(y, (-1, 0, 0, 0)),
    "weights from data": lambda m, x, y: F.conv2d(y, torch.cat([y, x]).mean((2, 3), keepdim=True)),
}


@pytest.mark.parametrize("name", SPLIT)
def test_what_splits_a_region_keeps_its_meaning(name):
    fused = assert_means_the_same(Between(SPLIT[name]), images(size=8, channels=8), steps=2)
    assert report(fused).fused_norms == 2 and not report(fused).fallbacks


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.main, self.extra, self.unread = (
            nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(4)
        )

    def forward(self, x):
        y = self.trunk(x)
        self.unread(y)
        main = self.main(y)
        return main, main[:, 1:], self.extra(y)


def test_an_unused_output_leaves_its_gradients_none():
    model, x = Branches(), images()
    fused = fused_copy(model)
    assert_same(*(step(each, x, forward=lambda x, each=each: each(x)[0]) for each in (fused, model)))
    assert fused.extra[0].weight.grad is None and len(report(fused).plans) == 1


def test_a_view_that_is_returned_shares_its_memory():
    whole, part, _ = fused_copy(Branches())(images())
    assert part.data_ptr() == whole[:, 1:].data_ptr()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_frozen_norm_is_known_by_its_arithmetic(dtype):
    model = randomized(nn.Sequential(nn.Conv2d(3, 8, 3), FrozenBatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)))
    model.append(randomized(FrozenBatchNorm2d(8)))
    fused, x = fused_copy(model), images()
    ours, theirs = (step(each, x, autocast=dtype)["outputs"]["y"] for each in (fused, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 if dtype is None else 0.05)
    assert report(fused).fused_norms == 2 and len(report(fused).plans) == 1


STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: F.batch_norm(a, None, None, training=True),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: a.relu(),
    lambda m, a, b: F.silu(a),
    lambda m, a, b: (a + b).relu_(),
    lambda m, a, b: m.conv(a).add_(b),
    lambda m, a, b: a.tanh(),
    lambda m, a, b: torch.cat([a[:, 4:], b.chunk(2, 1)[0]], 1),
    lambda m, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: a * b.mean((2, 3), keepdim=True),
    lambda m, a, b: stochastic_depth(a, 0.3, "row") + b,
    lambda m, a, b: m.gamma * a,
]


class RandomProgram(Between):
    def __init__(self, seed):
        super().__init__(None)
        draw = random.Random(seed)
        self.steps = [
            (draw.choice(STEPS), draw.randint(i // 2, i + 1), draw.randint(0, i + 1)) for i in range(12)
        ]
        self.returned = draw.sample(range(1, 14), 3)

    def forward(self, x):
        values = [x, self.first(x)]
        for compute, a, b in self.steps:
            values.append(compute(self, values[a], values[b]))
        return [self.second(values[-1]), *(values[i] for i in self.returned)]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    model, x = RandomProgram(seed).double(), images(n=3, size=5, channels=8).double()
    fused = fused_copy(model, check_every=2)
    for _ in range(2):
        torch.testing.assert_close(seeded_step(fused, x), seeded_step(model, x), rtol=1e-7, atol=1e-7)
    assert report(fused).fused_norms == 2 and not report(fused).fallbacks
