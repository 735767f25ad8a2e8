"""Trains a ResNet on a folder of Fashion-MNIST PNGs, from pretrained weights and from scratch, and compares.

Prints one JSON object, and exits with 1 unless fine-tuning beats both runs from scratch: the one with the
same flags, and the one at five times the learning rate.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

SIDE = 28
IMAGES = 2000
LOW_RATE, HIGH_RATE = "--lr=0.02", "--lr=0.1"


def write_pngs(data: Path, split: str, folder: Path) -> None:
    pixels = gzip.decompress((data / f"{split}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((data / f"{split}-labels-idx1-ubyte.gz").read_bytes())[8:]
    for i, label in enumerate(labels[:IMAGES]):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.frombytes("L", (SIDE, SIDE), pixels[i * SIDE**2 : (i + 1) * SIDE**2])
        image.save(folder / str(label) / f"{i}.png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--trainer", required=True, metavar="PATH", help="twinfuse-train")
    parser.add_argument("--weights", required=True, metavar="FILE", help="as of timm/resnet18.a1_in1k")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), metavar="DIR")
    parser.add_argument("--image-size", type=int, default=224, help="above 64, all runs have the same stem")
    parser.add_argument("--epochs", type=int, default=5)
    options, trainer_flags = parser.parse_known_args()
    recipe = [f"--image-size={options.image_size}", f"--epochs={options.epochs}", "--batch=64", "--json"]

    with tempfile.TemporaryDirectory() as folder:
        try:
            write_pngs(options.data, "train", Path(folder, "train"))
            write_pngs(options.data, "t10k", Path(folder, "val"))
        except (OSError, EOFError) as error:
            parser.error(f"Fashion-MNIST cannot be read from '{options.data}': {error}.")

        def train(*flags: str) -> tuple[str, float]:
            command = [options.trainer, "--data", folder, *recipe, *flags, *trainer_flags]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if done.returncode != 0:
                sys.exit(done.returncode)
            result = json.loads(done.stdout)
            return result["model"], result["test_accuracy"]

        model, tuned = train("--init", options.weights, LOW_RATE)
        same, best = (train("--model", model, rate)[1] for rate in (LOW_RATE, HIGH_RATE))
    print(json.dumps({"fine_tuned": tuned, "from_scratch": same, "from_scratch_at_higher_rate": best}))
    return 0 if tuned > max(same, best) else 1


if __name__ == "__main__":
    sys.exit(main())
