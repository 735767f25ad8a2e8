"""Real networks. The weights come from Hugging Face, and a failed download fails the test."""

import copy

import pytest
import timm
import torch
from support import (
    MULTIPLE,
    assert_as_exact,
    assert_really_fused,
    errors_against_f64,
    fused_copy,
    images,
    randomized,
    step,
)
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from twinfuse.torch import report


def pretrained(name):
    return timm.create_model(f"hf_hub:timm/{name}.a1_in1k", pretrained=True)


def smooth_images(device, n, size):
    """Pure noise is so unlike a photograph that it leaves many trained channels dead."""
    return torch.nn.functional.interpolate(images(device, n, size // 8), size, mode="bicubic")


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_timm_is_as_exact_as_unfused(name, training, device):
    model = pretrained(name).to(device).train(training)
    assert_as_exact(errors_against_f64(model, [smooth_images(device, 4, 64) for _ in range(5)]))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_each_plans_gradients_are_as_exact_as_unfused(name, training, device):
    """One plan alone turns no ReLU on most batches, so its best batch shows rounding and nothing else."""
    model = pretrained(name).to(device).train(training)
    stem = torch.nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool)
    batches = [smooth_images(device, 2, 64) for _ in range(6)]
    for number, part in enumerate([stem, model.layer1, model.layer2, model.layer3, model.layer4]):
        errors = errors_against_f64(part, batches)
        for group in ("input gradients", "gradients"):
            ours, theirs = errors[group]
            print(f"plan {number}, {group}: fused {min(ours):.1e}, unfused {min(theirs):.1e}")
            assert min(ours) <= MULTIPLE * min(theirs), (number, group, ours, theirs)
        with torch.no_grad():
            batches = [part(x) for x in batches]


def detection_backbone():
    network = resnet_fpn_backbone(backbone_name="resnet50", weights=None, trainable_layers=3)
    # Trained values keep a frozen network's activations in range. timm uses torchvision's names.
    assert not network.body.load_state_dict(pretrained("resnet50").state_dict(), strict=False).missing_keys
    assert isinstance(network.body.bn1, FrozenBatchNorm2d)
    return network


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "backbone"])
def test_in_f64_every_element_agrees(name):
    """Here rounding turns no ReLU."""
    model = (detection_backbone() if name == "backbone" else pretrained(name).train()).double()
    fused, x = fused_copy(model), smooth_images("cpu", 2, 64).double()
    torch.testing.assert_close(step(fused, x), step(model, x), rtol=1e-7, atol=1e-7)
    assert_really_fused(fused)


def test_a_detection_backbone_is_fused_whole(device):
    backbone = detection_backbone().to(device)
    assert_as_exact(errors_against_f64(backbone, [smooth_images(device, 2, 64) for _ in range(5)]))


def test_frozen_stages_save_nothing(device):
    body, saved, saved_before = fused_copy(detection_backbone()).to(device).body, [], {}
    for name in ("layer2", "layer3"):
        body[name].register_forward_pre_hook(lambda *_, name=name: saved_before.update({name: len(saved)}))
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda each: each):
        features = body(smooth_images(device, 2, 64))
    assert saved_before["layer2"] == 0 < saved_before["layer3"]
    assert [each.requires_grad for each in features.values()] == [False, True, True, True]
    plans = report(body).plans
    assert ["\nbackward" in plans[f"body.layer{i}.0.conv1"] for i in (1, 2)] == [False, True]


def test_the_frozen_start_of_a_sequential_saves_nothing(device):
    stage = randomized(copy.deepcopy(pretrained("resnet18").layer1)).to(device)
    stage[0].eval().requires_grad_(False)
    fused, x = fused_copy(stage), images(device, size=4, channels=64)
    torch.testing.assert_close(fused(x), stage(x), rtol=1e-4, atol=1e-4)
    assert {path: "\nbackward" in plan for path, plan in report(fused).plans.items()} == {
        "0.conv1": False,
        "1.conv1": True,
    }
