"""The training steps that are timed, who takes them, and what is measured of each."""

from dataclasses import dataclass

# These follow twinfuse-train --benchmark.
LARGEST_SMALL_IMAGE = 64
LEARNING_RATE = 1e-3
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
RUNS = 5
RUN_MILLISECONDS = 300
MAX_STEPS_PER_RUN = 50

CHECK_EVERY = 100

BACKENDS = ("auto", "legacy", "graph")
USUAL_PEERS = ("eager", "compile", "jax")
PEERS = (*USUAL_PEERS, "autotuned")
# Each with the flag of torch_step.py that runs it.
IN_PYTORCH = {
    "compile": [],
    **{each: [f"--{each}"] for each in ("eager", "autotuned", "plugin", "replayed", "unfused")},
}
# Those that get a ratio. The three in the middle run only if they are asked for.
RIVALS = (*BACKENDS, "plugin", "replayed", "unfused", *PEERS)
# In the order in which they run. `warm` and `checked` are `auto` again, on the cache that it filled.
CONTENDERS = {
    "auto": "twinfuse",
    "warm": "twinfuse, again",
    "checked": "twinfuse, checked",
    "plugin": "twinfuse.torch",
    "replayed": "fuse(), replayed",
    "unfused": "PyTorch, in a loop",
    "compile": "torch.compile",
    "autotuned": "max-autotune",
    "jax": "JAX",
    "eager": "PyTorch eager",
    "legacy": "twinfuse legacy",
    "graph": "twinfuse graph",
}


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    batch: int
    image_size: int
    classes: int


@dataclass(frozen=True)
class Measurement:
    """Named as the keys of `twinfuse-train --benchmark --json` are, except for `warm_cache`."""

    device: str
    ms_per_step: float
    peak_bytes: int
    startup_seconds: float
    loss: float
    skipped_steps: int = 0
    warm_cache: bool = False
    # With --check-every.
    ms_per_checked_step: float = 0
    first_check_seconds: float = 0
    checks: int = 0
    skipped_checks: int = 0
    mismatches: int = 0


def steps_per_run(ms_per_step: float) -> int:
    return min(max(int(RUN_MILLISECONDS / ms_per_step), 1), MAX_STEPS_PER_RUN)


def resnet50(dtype: str, batch: int) -> Case:
    return Case("resnet50", dtype, batch, image_size=224, classes=1000)


AGAINST_PEERS = {
    "resnet50-f16": resnet50("f16", 256),
    "resnet50-bf16": resnet50("bf16", 256),
    "resnet50-b32-f16": resnet50("f16", 32),
    "resnet18-f16": Case("resnet18", "f16", batch=512, image_size=32, classes=10),
    "resnet18-bf16": Case("resnet18", "bf16", batch=512, image_size=32, classes=10),
}
SCALING = {
    "resnet50-f16" if batch == 256 else f"resnet50-b{batch}-f16": resnet50("f16", batch)
    for batch in (32, 64, 128, 256, 512, 1024)
}
# For the plugin; models.py builds them. Each has its title, and its usual batch and image size.
_MODELS = {
    "resnet50": ("ResNet-50", 256, 224),
    "resnet18": ("ResNet-18", 256, 224),
    "resnet50d": ("ResNet-50-D", 256, 224),
    "seresnet50": ("SE-ResNet-50", 256, 224),
    "resnetv2_50": ("ResNetV2-50", 256, 224),
    "resnext50": ("ResNeXt-50", 256, 224),
    "regnet_y": ("RegNetY-3.2GF", 256, 224),
    "mobilenet_v2": ("MobileNetV2", 256, 224),
    "efficientnet_b0": ("EfficientNet-B0", 256, 224),
    "cspdarknet53": ("CSPDarknet-53", 128, 256),
    "unet": ("U-Net", 32, 256),
    "yolov8n": ("YOLOv8n", 16, 640),
    # No kernel is tuned for these, so they show what any other model gets.
    "regnetx_040": ("RegNetX-4GF", 256, 224),
    "mobilenetv3_large_100": ("MobileNetV3-Large", 256, 224),
    "dla34": ("DLA-34", 256, 224),
}
TITLES = {model: title for model, (title, _, _) in _MODELS.items()}
_CLASSES = {"unet": 8, "yolov8n": 80}
MODELS = {
    f"{model}-b{batch}": Case(model, "bf16", batch, side, _CLASSES.get(model, 1000))
    for model, (_, usual, side) in _MODELS.items()
    for batch in sorted({32, 128, usual})
}
CASES = AGAINST_PEERS | SCALING | MODELS

# Pairs of a case and a contender that answer a question about twinfuse alone.
STUDIES = {
    "startup": [("resnet50-f16", "auto"), ("resnet50-f16", "warm")],
    "check": [("resnet50-f16", "auto"), ("resnet50-f16", "checked")],
    "scaling": [(case, "auto") for case in SCALING],
}
