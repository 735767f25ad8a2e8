"""Trains a PyTorch model on Fashion-MNIST with and without twinfuse.torch.fuse, and compares.

Both runs of a seed have the same initial weights and batches. Prints one JSON object, and exits with 1 if the
mean accuracies are more than 0.4 points apart, or if a check finds a mismatch.
"""

import argparse
import gzip
import json
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import torch
from cases import CASES, MOMENTUM, WEIGHT_DECAY
from torch_step import build_network

import twinfuse.torch

LARGEST_GAP = 0.004
SIDE = 28
SHIFT = 2
LAST_GAMMA = 0.5  # Of each block, as in twinfuse-train.
RISE = 0.2  # The share of the steps over which the learning rate rises, as in twinfuse-train.
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Dataset = tuple[torch.Tensor, torch.Tensor]  # Bytes [N, 28, 28], and labels.


def read_split(folder: Path, name: str, limit: int | None) -> Dataset:
    def read(kind: str, header_bytes: int) -> torch.Tensor:
        content = bytearray(gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes()))
        return torch.frombuffer(content, dtype=torch.uint8, offset=header_bytes).to(DEVICE)

    return read("images-idx3", 16).view(-1, SIDE, SIDE)[:limit], read("labels-idx1", 8).long()[:limit]


def augmented(images: torch.Tensor) -> torch.Tensor:
    """Flips half of the images, and shifts each with black fill."""
    count = len(images)
    flipped = torch.where(torch.rand(count, 1, 1, device=DEVICE) < 0.5, images.flip(2), images)
    padded = torch.nn.functional.pad(flipped, [SHIFT] * 4)
    rows, columns = torch.randint(2 * SHIFT + 1, (2, count, 1), device=DEVICE) + torch.arange(
        SIDE, device=DEVICE
    )
    return padded[torch.arange(count, device=DEVICE)[:, None, None], rows[:, :, None], columns[:, None, :]]


def logits_of(network: torch.nn.Module, images: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    pixels = (images[:, None] / 127.5 - 1).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        return network(pixels).float()


def new_network(model: str, seed: int) -> torch.nn.Module:
    """With twinfuse-train's initialization. From others the loss may explode, unfused too."""
    torch.manual_seed(seed)
    network = build_network(replace(CASES["resnet18-f16"], model=model), DEVICE)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.reset_parameters()
    for name, parameter in network.named_parameters():
        if name.endswith(".bn2.weight"):
            torch.nn.init.constant_(parameter, LAST_GAMMA)
    return network


def train(network: torch.nn.Module, data: Dataset, options: argparse.Namespace) -> float:
    """Returns the largest loss after the first epoch, which shows an explosion."""
    images, labels = data
    peak = torch.zeros((), device=DEVICE)
    dtype = DTYPES[options.dtype]
    optimizer = torch.optim.SGD(network.parameters(), 0, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)
    for epoch in range(options.epochs):
        batches = torch.randperm(len(images), device=DEVICE).split(options.batch)
        for number, batch in enumerate(batches):
            done = (epoch + (number + 0.5) / len(batches)) / options.epochs
            optimizer.param_groups[0]["lr"] = options.lr * min(done / RISE, (1 - done) / (1 - RISE))
            optimizer.zero_grad()
            logits = logits_of(network, augmented(images[batch]), dtype)
            loss = torch.nn.functional.cross_entropy(logits, labels[batch])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if epoch > 0:
                peak = torch.maximum(peak, loss.detach())
    return float(peak)


def accuracy(network: torch.nn.Module, data: Dataset, options: argparse.Namespace) -> float:
    images, labels = data
    network.eval()
    with torch.no_grad():
        logits = [logits_of(network, each, DTYPES[options.dtype]) for each in images.split(options.batch)]
    return int((torch.cat(logits).argmax(1) == labels).sum()) / len(labels)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), metavar="DIR")
    parser.add_argument("--model", choices=("resnet18", "seresnet18", "mobilenet_v2"), default="resnet18")
    parser.add_argument("--check-every", type=positive, default=0, metavar="N", help="check the fused runs")
    parser.add_argument("--dtype", choices=DTYPES, default="f16" if DEVICE == "cuda" else "f32")
    parser.add_argument("--epochs", type=positive, default=15)
    parser.add_argument("--batch", type=positive, default=512)
    parser.add_argument("--lr", type=float, default=0.2, help="the peak learning rate")
    parser.add_argument("--seeds", type=positive, default=1, help="how many runs of each kind")
    parser.add_argument("--images", type=positive, help="use only the first so many of each split")
    options = parser.parse_args()
    try:
        training, test = (read_split(options.data, name, options.images) for name in ("train", "t10k"))
    except (OSError, EOFError) as error:
        parser.error(f"Fashion-MNIST cannot be read from '{options.data}': {error}.")

    torch.backends.cudnn.benchmark = True
    results: dict[str, list[float]] = {"fused": [], "unfused": []}
    for seed in range(options.seeds):
        for kind, accuracies in results.items():
            network = new_network(options.model, seed)
            if kind == "fused":
                twinfuse.torch.fuse(network, check_every=options.check_every)
            peak = train(network, training, options)
            accuracies.append(accuracy(network, test, options))
            print(f"Seed {seed}, {kind}: {accuracies[-1]:.2%}, peak loss {peak:.2f}", file=sys.stderr)
            if twinfuse.torch.report(network).fallbacks:
                sys.exit("Part of the fused model ran in PyTorch, so its accuracy proves nothing.")
    gap = statistics.mean(results["fused"]) - statistics.mean(results["unfused"])
    print(json.dumps({**results, "gap": gap}))
    return 0 if abs(gap) <= LARGEST_GAP else 1


if __name__ == "__main__":
    sys.exit(main())
