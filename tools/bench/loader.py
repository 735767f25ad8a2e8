"""Times the trainer's loader and PyTorch's DataLoader on 500x375 JPEGs, one after the other."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from programs import check_paths

try:
    import torch
    from torchvision import datasets, transforms
except ImportError:
    sys.exit("This needs a Python with torch, torchvision and Pillow.")

WIDTH, HEIGHT = 500, 375
DISTINCT_PHOTOS = 64
CLASSES = 8


def write_photo(path: Path) -> None:
    """Noise of equal strength in every octave, as photographs have, and less of it in colour."""
    pixels = torch.zeros(1, 3, HEIGHT, WIDTH)
    for octave in range(8):
        size = (HEIGHT >> octave, WIDTH >> octave)
        noise = torch.randn(1, 1, *size) + 0.3 * torch.randn(1, 3, *size)
        pixels += torch.nn.functional.interpolate(noise, (HEIGHT, WIDTH), mode="bilinear")
    photo = (128 + 16 * pixels[0]).clamp(0, 255).to(torch.uint8)
    transforms.functional.to_pil_image(photo).save(path, quality=92)


def link_folder(folder: Path, photos: list[Path], count: int) -> Path:
    """`count` training images. The test split keeps the trainer from holding some of them out."""
    for split, images in (("train", count), ("val", CLASSES)):
        for index in range(images):
            path = folder / split / f"class{index % CLASSES}" / f"photo{index:08}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            os.link(photos[index % len(photos)], path)
    return folder


def run_ours(program: str, folder: Path, cores: int, batch: int) -> dict[str, float]:
    command = [program, str(folder), str(cores), str(batch)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{program} failed with exit status {done.returncode}.")
    return dict(json.loads(done.stdout))


def images_per_second(batches: "torch.utils.data.DataLoader") -> float:
    start = time.perf_counter()
    images = sum(len(labels) for _, labels in batches)
    return images / (time.perf_counter() - start)


def compare(program: str, scratch: Path, cores: int, count: int, batch: int, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    photos = [scratch / f"{index}.jpg" for index in range(DISTINCT_PHOTOS)]
    for photo in photos:
        write_photo(photo)
    few = link_folder(scratch / "few", photos, count)
    many = link_folder(scratch / "many", photos, 10 * count)

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    batches = torch.utils.data.DataLoader(
        datasets.ImageFolder(few / "train", transforms.Compose(steps)),
        batch_size=batch,
        shuffle=True,
        num_workers=cores,
        persistent_workers=True,
    )
    images_per_second(batches)  # Starts the workers.
    ours, theirs = [], []
    for _ in range(rounds):
        ours.append(run_ours(program, few, cores, batch))
        theirs.append(images_per_second(batches))
    return {
        "cores": cores,
        "images": count,
        "mean_file_bytes": statistics.mean(photo.stat().st_size for photo in photos),
        "twinfuse_images_per_second": statistics.median(run["images"] / run["seconds"] for run in ours),
        "torch_images_per_second": statistics.median(theirs),
        "peak_bytes": max(run["peak_bytes"] for run in ours),
        "peak_bytes_for_ten_times": run_ours(program, many, cores, batch)["peak_bytes"],
    }


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", required=True, help="the path of twinfuse-bench-loader")
    parser.add_argument("--cores", type=int, default=len(allowed), help="for each loader (default: all)")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--images", type=int, help="in an epoch (default: 5 batches a core)")
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each, whose median is given")
    parser.add_argument("--json", action="store_true", help="print one object instead of the table")
    flags = parser.parse_args()
    check_paths(parser, flags.program, None)
    if not 1 <= flags.cores <= len(allowed):
        parser.error(f"--cores must be from 1 to {len(allowed)}.")
    count = 5 * flags.batch * flags.cores if flags.images is None else flags.images
    if min(flags.batch, flags.rounds) < 1 or count < CLASSES:
        parser.error(f"--batch and --rounds must be 1 or more, and --images {CLASSES} or more.")
    os.sched_setaffinity(0, allowed[: flags.cores])
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        result = compare(flags.program, Path(scratch), flags.cores, count, flags.batch, flags.rounds)
    if flags.json:
        print(json.dumps(result))
        return
    ours, theirs = result["twinfuse_images_per_second"], result["torch_images_per_second"]
    kilobytes = result["mean_file_bytes"] / 1000
    print(f"{count} JPEGs of {WIDTH}x{HEIGHT} and {kilobytes:.0f} kB to 224x224, on {flags.cores} cores")
    print(f"twinfuse     {ours:8.0f} images/s, {ours / theirs:.2f} times as many")
    print(f"DataLoader   {theirs:8.0f} images/s, with torch {torch.__version__}")
    for key, images in (("peak_bytes", count), ("peak_bytes_for_ten_times", 10 * count)):
        print(f"twinfuse     {result[key] / 2**20:8.1f} MiB at its peak for {images} images")


if __name__ == "__main__":
    main()
