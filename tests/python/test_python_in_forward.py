"""Python's own doings in a forward happen as they do unfused, and the norms around them are still fused."""

import random

import numpy as np
import pytest
import torch
from support import assert_same, fused_copy, images, norms_in_pytorch, randomized, seeded_step, step
from torch import nn

from twinfuse.torch import report

SETTINGS = {"scale": 1.0}


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.calls, self.seen, self.latest = middle, 0, [], None
        self.conv1, self.conv2 = nn.Conv2d(3, 3, 3, 1, 1), nn.Conv2d(3, 3, 1)
        self.bn1, self.bn2 = nn.BatchNorm2d(3), nn.BatchNorm2d(3)

    def forward(self, x):
        y = self.middle(self, self.bn1(self.conv1(x)).relu())
        return x + self.bn2(self.conv2(y))


def counted(m, y):
    m.calls += 1
    return y.square() if m.calls % 3 == 0 else y


def remembered(m, y):
    m.seen.clear()
    m.seen.append(y.detach().mean())
    m.latest = y
    return y


def printed(m, y):
    print("shape", tuple(y.shape))
    return y


def retuned(m, y):
    m.bn2.momentum = 0.5 if m.bn2.momentum == 0.1 else 0.1
    return y


MIDDLES = {
    "torch.rand": lambda m, y: y.square() if torch.rand(1).item() < 0.5 else y,
    "random": lambda m, y: y.square() if random.random() < 0.5 else y,
    "random factor": lambda m, y: y ** random.uniform(1, 2),
    "NumPy": lambda m, y: y.square() if np.random.rand() < 0.5 else y,
    "NumPy's arrays": lambda m, y: y + torch.from_numpy(np.random.randn(3, 1, 1)),
    "data": lambda m, y: y.square() if y[0, 0, 0, 0] > 0 else y,
    "global": lambda m, y: y.square() if SETTINGS["scale"] > 1 else y,
    "counter": counted,
    "list and attribute": remembered,
    "print": printed,
    "changed attribute": retuned,
}


@pytest.mark.parametrize("name", MIDDLES)
def test_nine_steps_go_alike(name, capsys):
    model = randomized(nn.Sequential(Block(MIDDLES[name]), Block(lambda m, y: y))).double()
    fused, batches, runs = fused_copy(model), [images(size=6).double() for _ in range(9)], []
    for each in (fused, model):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(3)
        results = []
        for number, x in enumerate(batches):
            SETTINGS["scale"] = 1 + number // 3
            results.append(step(each, x))
        draws = (torch.rand(()).item(), random.random(), np.random.rand())
        runs.append(
            (results, (draws, each[0].calls, capsys.readouterr().out), (each[0].seen, each[0].latest))
        )
    for ours, theirs in zip(runs[0][0], runs[1][0], strict=True):
        assert_same(ours, theirs)
    assert runs[0][1] == runs[1][1]
    torch.testing.assert_close(runs[0][2], runs[1][2])
    assert norms_in_pytorch(lambda: seeded_step(fused, batches[0])) == 0
    assert report(fused).fused_norms == 4


def test_an_exception_is_the_forwards_own_and_comes_after_what_preceded_it():
    def failing(m, y):
        m.calls += 1
        raise KeyError("mine")

    fused = fused_copy(Block(failing))
    with pytest.raises(KeyError, match="mine"):
        fused(images())
    assert fused.calls == 1 == fused.bn1.num_batches_tracked


def test_a_list_that_grows_for_ever_costs_its_block_alone():
    model = nn.Sequential(Block(lambda m, y: m.seen.append(y.detach()) or y), Block(lambda m, y: y))
    fused, x = fused_copy(model), images(size=6)
    for _ in range(13):
        assert_same(step(fused, x), step(model, x))
    torch.testing.assert_close(fused[0].seen, model[0].seen)
    assert list(report(fused).fallbacks) == ["0.bn1", "0.bn2"]
    assert "captured again and again" in report(fused).fallbacks["0.bn1"]
    assert norms_in_pytorch(lambda: step(fused, x)) == 2
