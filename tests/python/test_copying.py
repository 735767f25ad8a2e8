"""deepcopy, pickles and checkpoints."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import assert_really_fused, assert_same, fused_copy, images, small_network, small_timm, step
from torch import nn

import twinfuse
from twinfuse.torch import ConvBn, report, unfuse


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("make", [small_network, small_timm])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_is_fused_alike_and_independent(duplicate, make):
    fused, x = fused_copy(make(), check_every=1), images(size=32)
    fused(x)
    before = report(fused).checks.comparisons
    other = duplicate(fused)
    results = step(other, x)
    assert report(other).fused == report(fused).fused
    assert report(other).checks.comparisons > before == report(fused).checks.comparisons
    assert_same(results, step(fused, x))


def test_a_class_derived_from_a_fused_one_is_copied():
    fused, x = fused_copy(small_network()).eval(), images()

    class Doubled(type(fused[1][0])):
        def forward(self, x):
            return 2 * super().forward(x)

    fused[1][0].__class__ = Doubled
    assert torch.equal(copy.deepcopy(fused)(x), fused(x))


def test_a_layer_can_be_copied():
    layer, x = ConvBn(3, 4, 3), images()
    other = through_a_file(layer)
    assert_same(step(other, x), step(layer, x))
    assert other._twinfuse_session is layer._twinfuse_session


def test_an_unfused_model_pickles_without_twinfuse():
    fused = fused_copy(small_network())
    assert b"twinfuse" in pickle.dumps(fused)
    assert b"twinfuse" not in pickle.dumps(unfuse(fused))


def test_checkpoints_go_both_ways():
    fused, plain, x = fused_copy(small_network()), small_network(), images()
    fused(x)
    fused.load_state_dict(plain.state_dict(), assign=True)
    other = small_network()
    other.load_state_dict(fused.state_dict())
    assert_same(step(fused, x), step(other, x))


def test_a_pickle_of_version_0_1_opens():
    """Never write the file again. It has a fused Sequential with every layer, an input and its output."""
    model, x, y = torch.load(Path(__file__).with_name("fused_0_1.pt"), weights_only=False)
    torch.testing.assert_close(model(x), y)
    assert_really_fused(model)
    assert isinstance(model, nn.Sequential) and report(model).fused_norms == report(model).norms > 10
    assert report(model).checks.comparisons > 0


def test_an_option_of_a_later_version_is_named():
    later = pickle.dumps(fused_copy(small_network(), check_every=1)).replace(b"check_every", b"later_thing")
    with pytest.raises(twinfuse.InvalidArgumentError, match="later_thing, which needs a later twinfuse"):
        pickle.loads(later)
