"""The PyTorch models of the cases, with random weights, and their losses on random labels."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from cases import Case
from torch import Tensor, nn

_BOXES_IN_AN_IMAGE = 8
_TORCHVISION_NAMES = {"resnext50": "resnext50_32x4d", "regnet_y": "regnet_y_3_2gf"}
_TIMM_OPTIONS: dict[str, dict[str, Any]] = {
    "resnet50d": {"drop_path_rate": 0.05},
    "seresnet50": {},
    "resnetv2_50": {},
    "cspdarknet53": {"act_layer": "silu"},
    "regnetx_040": {},
    "mobilenetv3_large_100": {},
    "dla34": {},
    "seresnet18": {},
}


def _level(in_channels: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (in_channels, width):
        layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):  # type: ignore[misc, unused-ignore]
    """Five levels from 64 to 1,024 channels, with a class for each pixel."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        widths = [64 << level for level in range(5)]
        self.encoder = nn.ModuleList(_level(a, b) for a, b in itertools.pairwise([3, *widths]))
        self.enlarge = nn.ModuleList(
            nn.ConvTranspose2d(2 * each, each, 2, 2) for each in reversed(widths[:-1])
        )
        self.decoder = nn.ModuleList(_level(2 * each, each) for each in reversed(widths[:-1]))
        self.classifier = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Any:
        features: list[Tensor] = []
        for level in self.encoder:
            features.append(level(nn.functional.max_pool2d(features[-1], 2) if features else x))
        x = features.pop()
        for enlarge, level in zip(self.enlarge, self.decoder, strict=True):
            x = level(torch.cat([features.pop(), enlarge(x)], 1))
        return self.classifier(x)


def fit_to_small_images(network: nn.Module) -> None:
    """Takes out the first two strides of a ResNet or a MobileNetV2."""
    if isinstance(network, torchvision.models.MobileNetV2):
        strided = [
            each for each in network.modules() if isinstance(each, nn.Conv2d) and each.stride != (1, 1)
        ]
        for each in strided[:2]:
            each.stride = (1, 1)
    else:
        network.conv1 = nn.Conv2d(3, 64, kernel_size=3, padding=1, bias=False)
        network.maxpool = nn.Identity()


def build_model(name: str, classes: int) -> nn.Module:
    if name == "unet":
        return UNet(classes)
    if name == "yolov8n":
        from ultralytics.cfg import get_cfg  # The other cases run without it.
        from ultralytics.nn.tasks import DetectionModel

        detector: nn.Module = DetectionModel("yolov8n.yaml", nc=classes, verbose=False)
        detector.args = get_cfg()
        return detector
    if name in _TIMM_OPTIONS:
        import timm  # The other cases run without it.

        return timm.create_model(name, num_classes=classes, **_TIMM_OPTIONS[name])
    return torchvision.models.get_model(_TORCHVISION_NAMES.get(name, name), num_classes=classes)


def build_loss(case: Case, network: Any, device: str) -> Callable[[Any], Any]:
    """Returns a function from the network's result to the loss."""
    if case.model == "yolov8n":
        boxes = _BOXES_IN_AN_IMAGE * case.batch
        targets = {
            "batch_idx": torch.arange(boxes, device=device) // _BOXES_IN_AN_IMAGE,
            "cls": torch.randint(case.classes, (boxes, 1), device=device),
            "bboxes": torch.empty(boxes, 4, device=device).uniform_(0.2, 0.6),
        }
        return lambda result: network.loss(targets, result)[0].sum()
    pixels = (case.image_size, case.image_size) if case.model == "unet" else ()
    labels = torch.randint(case.classes, (case.batch, *pixels), device=device)
    return lambda result: nn.functional.cross_entropy(result, labels)
