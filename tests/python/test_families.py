"""One small model of each family, fused against unfused. In f64, where rounding turns no ReLU."""

import pytest
import timm
import torch
import torchvision
from support import assert_really_fused, fused_copy, images, norms_in_pytorch, randomized, seeded_step
from torchvision.models import densenet, regnet, shufflenetv2

from twinfuse.torch import report


def from_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


NARROW = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}
FAMILIES = {
    "ResNet-D with drop path": from_timm("resnet50d", drop_path_rate=0.5, **NARROW),
    "SE-ResNeXt": from_timm("seresnext26d_32x4d", **NARROW),
    "pre-activation": from_timm("resnetv2_50", layers=(1, 1, 1, 1), channels=(32, 32, 64, 64)),
    "Res2Net": from_timm("res2net50_26w_4s", layers=(2, 1, 1, 1), channels=(16, 16, 32, 32)),
    "EfficientNet": from_timm("test_efficientnet", drop_path_rate=0.5),
    "MobileNetV3": from_timm("mobilenetv3_small_050"),
    "CSP": from_timm("cs3darknet_focus_s"),
    "RepVGG": from_timm("repvgg_a0"),
    "RegNetY": lambda: regnet.RegNet(regnet.BlockParams([1, 2], [16, 32], [8, 8], [1, 1], [2, 2], 0.25), 5),
    "DenseNet": lambda: densenet.DenseNet(8, (3, 2), 16, num_classes=5),
    "ShuffleNet": lambda: shufflenetv2.ShuffleNetV2([2, 2, 2], [8, 16, 32, 64, 64], 5),
    "Inception": lambda: torchvision.models.inception.InceptionA(3, 8),
    "DeepLab": lambda: torchvision.models.segmentation.deeplabv3.ASPP(3, [2, 4], 8),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_outputs_gradients_and_statistics(name):
    model, x = randomized(FAMILIES[name]()).double(), images(n=3, size=40).double()
    fused = fused_copy(model)
    torch.testing.assert_close(seeded_step(fused, x), seeded_step(model, x), rtol=1e-6, atol=1e-6)
    assert_really_fused(fused)
    assert len(report(fused).plans) == 1
    assert norms_in_pytorch(lambda: fused(x.requires_grad_())) == 0


@pytest.mark.parametrize("backend", ["auto", "legacy", "graph"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_checked_step_on_a_gpu(name, backend, cuda):
    model = randomized(FAMILIES[name]()).to(cuda, memory_format=torch.channels_last)
    fused = fused_copy(model, backend=backend, check_every=1, tune=False)
    seeded_step(fused, images(cuda, n=8, size=64), autocast=torch.bfloat16)
    assert_really_fused(fused)
    assert report(fused).checks.comparisons > 0
