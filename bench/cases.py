"""The training steps that are timed, and what is measured of each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    batch: int
    image_size: int
    classes: int


@dataclass(frozen=True)
class Measurement:
    """Named as the keys of `twinfuse-train --benchmark --json` are."""

    device: str
    ms_per_step: float
    peak_bytes: int
    startup_seconds: float
    loss: float
    skipped_steps: int = 0


CASES = {
    "resnet50-f16": Case("resnet50", "f16", batch=256, image_size=224, classes=1000),
    "resnet50-bf16": Case("resnet50", "bf16", batch=256, image_size=224, classes=1000),
    "resnet18-f16": Case("resnet18", "f16", batch=512, image_size=32, classes=10),
}
