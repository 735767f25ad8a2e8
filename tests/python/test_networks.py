"""Networks and their nodes against PyTorch in f64, through the programs that lie beside $TWINFUSE_TRAINER."""

import os
import subprocess
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn


def program(name, *words):
    command = [Path(os.environ["TWINFUSE_TRAINER"]).with_name(name), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def nhwc(tensor):
    return (tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor[:, None, None]).detach().contiguous()


def assert_same(spec, model, x, folder, more_inputs=(), tolerance=1e-11):
    """Compares y, dx, and for a module its gradients and running statistics."""
    is_module = isinstance(model, nn.Module)
    inputs = {name: value.clone() for name, value in model.state_dict().items()} if is_module else {}
    y = model(x.requires_grad_())
    dy = torch.randn_like(y)
    y.backward(dy)
    inputs |= {name: nhwc(value) for name, value in [("x", x), ("dy", dy), *more_inputs]}
    save_file(inputs, folder / "in")
    program("twinfuse", "run", spec, "--backend=reference", "--in", folder / "in", "--out", folder / "out")
    wanted = {"y": nhwc(y), "dx": nhwc(x.grad)}
    if is_module:
        wanted |= {f"grad.{name}": value.grad for name, value in model.named_parameters()}
        wanted |= {name: value for name, value in model.named_buffers() if "running" in name}
    got = load_file(folder / "out")
    assert got.keys() == wanted.keys()
    # A gradient that a later norm cancels is all rounding, so the largest tensor sets a floor.
    floor = 1e-3 * max(value.abs().max() for value in wanted.values())
    for name, value in wanted.items():
        assert got[name].shape == value.shape, name
        assert (got[name] - value).abs().max() <= tolerance * max(value.abs().max(), floor), name


def assert_same_node(text, model, folder, size=(7, 10), x=None):
    x = torch.randn(2, 6, *size, dtype=torch.float64) if x is None else x
    if isinstance(model, nn.Module):
        model = nn.Sequential(model).double()
    assert_same(f"network n=2 c=6 h={size[0]} w={size[1]} dtype=f64; {text}", model, x, folder)


ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "leaky_relu slope=-0.3": partial(F.leaky_relu, negative_slope=-0.3),
    "silu": F.silu,
    "hardswish": F.hardswish,
    # PyTorch's own slope is 1/6 rounded to f32.
    "hardsigmoid": lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5,
    "sigmoid": torch.sigmoid,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_also_at_their_kinks(name, tmp_path):
    x = 4 * torch.randn(2, 6, 7, 10, dtype=torch.float64)
    x[0, 0, 0, :6] = torch.tensor([0, 3, -3, 6, 50, -50])
    assert_same_node(f"activation act={name}", ACTIVATIONS[name], tmp_path, x=x)


def test_hardsigmoid_is_pytorchs_own(tmp_path):
    x = torch.arange(-4.0, 5, dtype=torch.float64).view(1, 9, 1, 1)
    spec = "network n=1 c=9 h=1 w=1 dtype=f64; activation act=hardsigmoid"
    assert_same(spec, F.hardsigmoid, x, tmp_path, tolerance=1e-7)


@pytest.mark.parametrize("ceil", [0, 1])
@pytest.mark.parametrize(
    ("kernel", "stride", "pad"), [(2, 2, 0), (2, 2, 1), (3, 2, 1), (3, 3, 0), (2, 4, 0), (5, 3, 2)]
)
def test_pooling(kernel, stride, pad, ceil, tmp_path):
    keys = f"r={kernel} stride={stride} pad={pad} ceil={ceil}"
    window = {"kernel_size": kernel, "stride": stride, "padding": pad, "ceil_mode": bool(ceil)}
    for text, pool in [
        ("maxpool", nn.MaxPool2d(**window)),
        ("maxpool dilation=2", nn.MaxPool2d(**window, dilation=2)),
        ("meanpool", nn.AvgPool2d(**window)),
        ("meanpool count_pad=0", nn.AvgPool2d(**window, count_include_pad=False)),
        ("meanpool divisor=7", nn.AvgPool2d(**window, divisor_override=7)),
    ]:
        assert_same_node(f"{text} {keys}", pool, tmp_path)


NODES = {
    "upsample scale=2,3": lambda: nn.Upsample(scale_factor=(2, 3)),
    "upsample size=9,23": lambda: nn.Upsample((9, 23)),
    "upsample size=3,4": lambda: nn.Upsample((3, 4)),
    "upsample scale=2 method=bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "upsample size=5,23 method=bilinear": lambda: nn.Upsample((5, 23), mode="bilinear"),
    "upsample size=1,23 method=bilinear corners=1": lambda: nn.Upsample(
        (1, 23), mode="bilinear", align_corners=True
    ),
    "pad pad=1,2,3,0": lambda: nn.ZeroPad2d((3, 0, 1, 2)),
    "meanpool r=2 pad=0,1,0,1": lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.AvgPool2d(2, 1)),
    "meanpool r=3 stride=2 pad=1,0,0,1": lambda: nn.Sequential(
        nn.ZeroPad2d((0, 1, 1, 0)), nn.AvgPool2d(3, 2)
    ),
    "shuffle groups=2": lambda: nn.ChannelShuffle(2),
    "slice first=1 k=3; concat in=x,@1": lambda: lambda x: torch.cat([x, x[:, 1:4]], 1),
    "avgpool; multiply in=x,@1": lambda: lambda x: x * x.mean((2, 3), keepdim=True),
    "conv name=0 k=4 r=3 pad=1": lambda: nn.Conv2d(6, 4, 3, padding=1, bias=False),
    "convtranspose name=0 k=4 r=2 stride=2": lambda: nn.ConvTranspose2d(6, 4, 2, 2, bias=False),
    "convtranspose name=0 k=4 r=3 stride=3,2 pad=1 output_pad=2,1 groups=2 dilation=2 bias=1": lambda: (
        nn.ConvTranspose2d(6, 4, 3, (3, 2), 1, (2, 1), 2, dilation=2)
    ),
    "batchnorm name=0 affine=0": lambda: nn.BatchNorm2d(6, affine=False),
    "batchnorm name=0 running=0 mode=frozen": lambda: nn.BatchNorm2d(6, track_running_stats=False).eval(),
}


@pytest.mark.parametrize("text", NODES)
def test_other_nodes(text, tmp_path):
    assert_same_node(text, NODES[text](), tmp_path)


class Masked(nn.Module):
    """Drop path or dropout, with its random numbers drawn beforehand."""

    def __init__(self, *shape):
        super().__init__()
        self.mask = torch.bernoulli(torch.full(shape, 0.75, dtype=torch.float64)) / 0.75

    def forward(self, x):
        return x * self.mask


def assert_example_matches(name, model, masks, folder):
    for module in model.double().modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, std=0.3)
    x = torch.randn(4, 3, 70, 70, dtype=torch.float64)  # Its sides do not halve evenly.
    assert_same(program(name, "spec", "f64", 4, 70), model, x, folder, masks, tolerance=1e-8)


def test_the_se_resnet_example_is_timms(tmp_path):
    model = timm.create_model(
        "resnet50d", num_classes=10, drop_path_rate=0.1, block_args={"attn_layer": "se"}
    )
    masks = []
    for name, block in list(model.named_modules()):
        if isinstance(block, timm.models.resnet.Bottleneck):
            block.drop_path = Masked(4, 1, 1, 1)
            masks.append((f"{name}.drop_path", block.drop_path.mask))
    assert_example_matches("example_se_resnet50d", model, masks, tmp_path)


def test_the_mobilenet_example_is_torchvisions(tmp_path):
    model = torchvision.models.mobilenet_v2(num_classes=10)
    model.classifier[0] = Masked(4, 1280)
    assert_example_matches("example_mobilenet_v2", model, [("dropout", model.classifier[0].mask)], tmp_path)
