"""twinfuse for PyTorch: `fuse(model)`, and the layers as modules."""

from twinfuse.torch._backends import backend
from twinfuse.torch._fuse import fuse, unfuse
from twinfuse.torch._layers import (
    BasicBlock,
    BatchNorm,
    Bias,
    Bottleneck,
    ConvBias,
    ConvBn,
    GlobalAvgPool,
    LayerNorm,
    Linear,
    MaxPool,
)
from twinfuse.torch._report import Checks, Mismatch, Report, report

__all__ = [
    "BasicBlock",
    "BatchNorm",
    "Bias",
    "Bottleneck",
    "Checks",
    "ConvBias",
    "ConvBn",
    "GlobalAvgPool",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "Mismatch",
    "Report",
    "backend",
    "fuse",
    "report",
    "unfuse",
]
