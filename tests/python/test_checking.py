"""The check during training."""

import pytest
import torch
import torchvision
from support import assert_same, fused_copy, images, small_network, step
from torch.utils.checkpoint import checkpoint

import twinfuse
from twinfuse.torch import fuse, report


def comparisons_by_step(model, take_step, steps):
    totals = [0]
    for _ in range(steps):
        take_step()
        totals.append(report(model).checks.comparisons)
    return [after - before for before, after in zip(totals, totals[1:], strict=False)]


def test_every_third_step_is_checked_and_nothing_changes(device):
    model, x = small_network().to(device), images(device)
    checked, unchecked = fused_copy(model, check_every=3), fused_copy(model)
    counts = comparisons_by_step(checked, lambda: assert_same(step(checked, x), step(unchecked, x)), 5)
    assert counts[0] > 0 and counts == [counts[0], 0, 0, counts[0], 0]
    checks = report(checked).checks
    assert (checks.mismatches, sum(checks.pairs.values())) == (0, sum(counts))
    assert report(unchecked).checks.comparisons == 0


def test_backward_is_checked_too(device):
    fused = fused_copy(small_network().to(device), check_every=1)
    loss = fused(images(device)).sum()
    assert comparisons_by_step(fused, loss.backward, 1)[0] > report(fused).checks.mismatches


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_forward_is_no_step(reentrant):
    fused, x = fused_copy(small_network(), check_every=2), images().requires_grad_()
    counts = comparisons_by_step(
        fused, lambda: checkpoint(fused, x, use_reentrant=reentrant).sum().backward(), 3
    )
    assert counts[0] > 0 and counts == [counts[0], 0, counts[0]]


def test_a_planted_fault_is_reported_with_its_module_path(device):
    backbone = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None
    )
    fuse(backbone.to(device), check_every=1, plant_fault="border-row:body.layer2.1.conv2")
    with pytest.raises(twinfuse.MismatchError, match=r"Mismatch in layer body\.layer2\.1\.conv2,"):
        backbone(images(device, n=1, size=32))
    assert [each.layer for each in report(backbone).checks.first_mismatches] == ["body.layer2.1.conv2"]


@pytest.mark.parametrize(
    "fault", ["border-row:0.0", "biased-variance:0.1", "biased-variance:1.1.downsample.1"]
)
def test_a_mismatch_can_be_logged_and_saved(fault, device, caplog, tmp_path):
    options = {"check_every": 1, "on_mismatch": "log", "replay_dir": tmp_path, "plant_fault": fault}
    fused, path = fused_copy(small_network().to(device), **options), fault.partition(":")[2]
    step(fused, images(device))
    (mismatch,) = report(fused).checks.first_mismatches
    assert mismatch.layer == path and mismatch.value != mismatch.other_value
    assert [str(each) for each in tmp_path.iterdir()] == [mismatch.replay_file]
    assert f"Mismatch in layer {path}," in caplog.text
    assert f"\n  {path}, " in str(report(fused))


def test_a_banned_plan_is_made_again(device):
    fused = fused_copy(
        small_network().to(device), check_every=100, on_mismatch="ban", plant_fault="border-row:0.0"
    )
    with torch.no_grad():
        for _ in range(2):
            fused(images(device))
    assert "banned" in report(fused).plans["0.0"], report(fused).plans["0.0"]
