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


def as_imagenet(paths):
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return (pixels_of(paths) / 255 - mean) / std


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


def scheduler(name, optimizer, warm_up, steps):
    """PyTorch's own, stepped after each batch."""
    lr = torch.optim.lr_scheduler
    rise = lr.LinearLR(optimizer, 1 / warm_up, total_iters=warm_up - 1)
    if name == "step":
        return lr.ChainedScheduler([rise, lr.MultiStepLR(optimizer, [steps // 3, 2 * steps // 3])])
    return lr.SequentialLR(optimizer, [rise, lr.CosineAnnealingLR(optimizer, steps - warm_up)], [warm_up])


@pytest.mark.parametrize(("schedule", "spared"), [("cosine", True), ("step", False)])
def test_a_recipe_trains_as_in_pytorch(schedule, spared, device, tmp_path):
    """Each step takes the whole training set, so its order does not matter."""
    steps, warm_up, rate, decay, smoothing, classes = 6, 2, 0.01, 0.25, 0.2, 8
    paths = {
        split: [write_image(tmp_path / split / str(i % classes) / f"{i}.png", 16) for i in range(count)]
        for split, count in (("train", 16), ("val", 24))
    }
    common = [
        "--data",
        tmp_path,
        "--batch=16",
        *EXACT,
        "--backend",
        "auto" if device.type == "cuda" else "reference",
    ]
    trainer(*common, "--model=resnet18", "--epochs=1", "--lr=1e-30", "--out", tmp_path / ".start")
    recipe = [f"--epochs={steps}", f"--lr={rate}", f"--schedule={schedule}", f"--warmup-epochs={warm_up}"]
    recipe += [
        f"--weight-decay={decay}",
        f"--label-smoothing={smoothing}",
        *["--spare-norms-and-biases"] * spared,
    ]
    run = ["--out", tmp_path / ".run"]
    trainer(*common, *recipe, *run, "--init", tmp_path / ".start", "--max-steps=3")
    result = trainer(*run, "--resume")

    start = load_file(tmp_path / ".start/model.safetensors")
    network = torchvision.models.resnet18(num_classes=classes)
    network.conv1, network.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    network.double().load_state_dict(start)
    x = {split: as_imagenet(files) for split, files in paths.items()}
    labels = {split: torch.arange(len(files)) % classes for split, files in paths.items()}
    groups = [
        {"params": [p], "weight_decay": 0 if spared and p.dim() == 1 else decay} for p in network.parameters()
    ]
    optimizer = torch.optim.SGD(groups, rate, momentum=0.9, nesterov=True)
    rates = scheduler(schedule, optimizer, warm_up, steps)
    for line in (tmp_path / ".run/metrics.jsonl").read_text().splitlines():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            network(x["train"]), labels["train"], label_smoothing=smoothing
        )
        loss.backward()
        assert json.loads(line)["learning_rate"] == pytest.approx(rates.get_last_lr()[0], rel=1e-6)
        assert json.loads(line)["loss"] == pytest.approx(loss.item(), rel=1e-3)
        optimizer.step()
        rates.step()

    assert json.loads(line)["step"] == steps
    trained = load_file(tmp_path / ".run/model.safetensors")
    for name, wanted in network.named_parameters():
        assert (trained[name] - wanted).norm() < 0.05 * (wanted - start[name]).norm(), name
    network.load_state_dict(trained)
    logits = network.eval()(x["val"]).detach()
    hits = logits.topk(5).indices == labels["val"][:, None]
    assert result["test_accuracy"] == pytest.approx(hits[:, 0].double().mean().item())
    assert result["test_top5_accuracy"] == pytest.approx(hits.any(1).double().mean().item())
    assert result["test_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels["val"]).item(), rel=1e-4
    )


@pytest.mark.parametrize("name", ["resnet50d", "resnet101", "resnet152"])
def test_deep_models_predict_as_in_pytorch(name, tmp_path):
    if name == "resnet50d":
        network = timm.create_model(name, num_classes=4)
    else:
        network = getattr(torchvision.models, name)(num_classes=4, zero_init_residual=True)
    for key, value in network.state_dict().items():
        if key.endswith("bn3.weight"):
            value.fill_(0.1)
    save_file(network.state_dict(), tmp_path / "weights.safetensors")
    paths = [write_image(tmp_path / f"{i}.png", 32) for i in range(2)]
    predicted = trainer(
        "--init", tmp_path / "weights.safetensors", "--image-size=32", *EXACT, "--predict", *paths
    )
    assert predicted["model"] == name
    assert_same_logits(predicted, network, as_imagenet(paths))


def test_resnet50d_fine_tunes_from_timm_and_loads_back(tmp_path):
    for i in range(8):
        write_image(tmp_path / "data" / str(i % 2) / f"{i}.png", 32)
    network = timm.create_model("resnet50d", num_classes=2)
    start = {key: value * (3 if value.dim() == 4 else 1) for key, value in network.state_dict().items()}
    save_file(start, tmp_path / "weights.safetensors")
    flags = ["--data", tmp_path / "data", "--image-size=32", "--batch=4", "--epochs=1", "--lr=1e-3", *EXACT]
    trainer("--init", tmp_path / "weights.safetensors", "--out", tmp_path / "run", *flags)
    network.load_state_dict(load_file(tmp_path / "run" / "model.safetensors"))
    for name in ("conv1.0.weight", "conv1.6.weight", "layer2.0.downsample.1.weight"):
        assert network.state_dict()[name].norm() < 0.5 * start[name].norm()
