"""twinfuse-train's files in PyTorch, and PyTorch's in twinfuse-train, which $TWINFUSE_TRAINER names."""

import json
import os
import subprocess

import pytest
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import center_crop, pil_to_tensor

EXACT = ["--dtype=f32", "--no-tf32"]


def trainer(*flags):
    command = [os.environ["TWINFUSE_TRAINER"], "--json", "--no-tune", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_image(path, side):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy())
    coarse.resize((side, side), Image.Resampling.BICUBIC).save(path)
    return path


def pixels_of(paths):
    return torch.stack([pil_to_tensor(Image.open(path)) for path in paths]).double()


def assert_same_logits(predicted, network, inputs):
    wanted = network.double().eval()(inputs).detach()
    got = torch.tensor([each["logits"] for each in predicted["predictions"]])
    error = float((got - wanted).norm() / wanted.norm())
    print(f"The logits differ by {error:.1e}.")
    assert error < 2e-5
    assert (wanted[0] - wanted[1]).norm() > 1e-3 * wanted.norm()


@pytest.mark.parametrize("stem", [3, 7])
def test_a_resumed_run_loads_into_torchvision(stem, device, tmp_path):
    paths = [write_image(tmp_path / "data" / str(i % 3) / f"{i}.png", 16) for i in range(36)]
    network = torchvision.models.resnet18(num_classes=3)
    start = ["--model=resnet18"]
    if stem == 3:
        network.conv1 = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = torch.nn.Identity()
    else:
        save_file(torchvision.models.resnet18().state_dict(), tmp_path / "start.safetensors")
        start = ["--init", tmp_path / "start.safetensors"]
    first, second = ("legacy", "graph") if device.type == "cuda" else ("reference", "reference")
    run = ["--out", tmp_path / "run"]
    recipe = ["--data", tmp_path / "data", "--batch=8", "--epochs=1", "--lr=0.001"]

    trainer(*run, *start, *recipe, "--max-steps=2", "--backend", first)
    resumed = trainer(*run, "--resume", "--backend", second)
    assert (resumed["resumed_from"], resumed["steps"], resumed["backend"]) == (2, 4, second)

    model = tmp_path / "run/model.safetensors"
    network.load_state_dict(load_file(model), strict=True)
    assert network.bn1.num_batches_tracked == 4
    with safe_open(model, "pt") as file:
        inputs = json.loads(file.metadata()["twinfuse.inputs"])
    mean, inverse_std = (torch.tensor(inputs[name]).view(3, 1, 1) for name in ("mean", "inverse_std"))
    predicted = trainer(*run, *EXACT, "--backend", second, "--predict", *paths[:4])
    assert_same_logits(predicted, network, (pixels_of(paths[:4]) - mean) * inverse_std)


def test_timm_weights_predict_as_in_timm(tmp_path):
    name = "timm/resnet18.a1_in1k"
    network = timm.create_model(f"hf_hub:{name}", pretrained=True)
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    paths = [write_image(tmp_path / f"{i}.png", 256) for i in range(2)]
    predicted = trainer("--init", hf_hub_download(name, "model.safetensors"), *EXACT, "--predict", *paths)
    assert_same_logits(predicted, network, (center_crop(pixels_of(paths), 224) / 255 - mean) / std)
