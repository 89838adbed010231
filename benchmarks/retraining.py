"""Train the releases that benchmarks.patches packs: ResNet-18 on CIFAR-10, and five retrainings.

    python -m benchmarks.retraining CIFAR OUT

CIFAR holds train/ and test/, with a folder for each class. The first release is ImageNet's
ResNet-18 after one epoch on 4,800 images. Each retraining adds 4,800 images, and runs AdamW over
every layer for 300 steps of 32 images, drawn from the newest 9,600.
"""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

RETRAININGS = 5
NEW_IMAGES, TEST_IMAGES, SAMPLES = 4800, 1000, 256
SIDE, BATCH, RATE = 64, 32, 1e-3


def shuffled(folder, count, rng):
    paths = sorted(folder.glob("*/*"))
    return [paths[index] for index in rng.permutation(len(paths))[:count]]


def load(paths):
    """The images as the network takes them, and their classes."""
    names = sorted({path.parent.name for path in paths})
    pixels = np.stack([Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path in paths])
    images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
    return images, torch.tensor([names.index(path.parent.name) for path in paths])


def train(network, images, classes, order):
    optimiser = torch.optim.AdamW(network.train().parameters(), RATE)
    batches = order.split(BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, total_steps=len(batches))
    for batch in batches:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(images[batch]), classes[batch]).backward()
        optimiser.step()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    paths = shuffled(args.cifar / "train", NEW_IMAGES * (1 + RETRAININGS), rng)
    test_images, test_classes = load(shuffled(args.cifar / "test", TEST_IMAGES, rng))
    np.save(args.out / "test.npy", test_images.numpy())
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    for release in range(1, RETRAININGS + 2):
        images, classes = load(paths[: release * NEW_IMAGES][-2 * NEW_IMAGES :])
        if release == 1:
            np.save(args.out / "samples.npy", images[:SAMPLES].numpy())
        order = torch.randperm(len(images)) if release > 1 else torch.arange(len(images))
        train(network, images, classes, order)
        with torch.no_grad():
            right = network.eval()(test_images).argmax(1) == test_classes
        print(f"v{release}: top-1 {right.float().mean():.1%}", flush=True)
        torch.onnx.export(
            network,
            images[:2],
            args.out / f"v{release}.onnx",
            input_names=["x"],
            dynamic_axes={"x": {0: "n"}},
            dynamo=False,
        )


if __name__ == "__main__":
    main()
