"""CURL's expanded data: each image in six forms, which are the same in every epoch."""

import random
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from slimcast_server.training.data import Batched, Images


def _turned(image: Tensor, rng: random.Random) -> Tensor:
    from torchvision.transforms.functional import rotate  # seconds that an ONNX run need not wait

    turned: Tensor = rotate(image, rng.uniform(0, 360))
    return turned


def _with_a_hole(image: Tensor, rng: random.Random) -> Tensor:
    share, image = rng.uniform(0.2, 0.5), image.clone()
    height, width = (round(share * side) for side in image.shape[1:])
    top, left = rng.randint(0, image.shape[1] - height), rng.randint(0, image.shape[2] - width)
    image[:, top : top + height, left : left + width] = 0
    return image


def _shuffled(image: Tensor, rng: random.Random, across: int) -> Tensor:
    """In `across` x `across` tiles. An edge that does not fill a tile stays."""
    height, width = (side // across for side in image.shape[1:])
    shuffled, corners = image.clone(), [divmod(tile, across) for tile in range(across**2)]
    tiles = [
        (..., slice(y * height, (y + 1) * height), slice(x * width, (x + 1) * width))
        for y, x in corners
    ]
    for target, source in zip(tiles, rng.sample(tiles, len(tiles)), strict=True):
        shuffled[target] = image[source]
    return shuffled


FORMS: tuple[Callable[[Tensor, random.Random], Tensor], ...] = (
    lambda image, _: image,
    _turned,
    _with_a_hole,
    *(partial(_shuffled, across=across) for across in (2, 3, 4)),
)


class Expanded(Batched[tuple[Tensor, Tensor, Tensor]]):
    """Batches of images, labels and positions in the set."""

    def __init__(self, images: Images) -> None:
        self.images = images

    def __len__(self) -> int:
        return len(FORMS) * len(self.images)

    def __getitem__(self, positions: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        images, labels = self.images[[position // len(FORMS) for position in positions]]
        altered = [
            FORMS[position % len(FORMS)](image, random.Random(position))
            for image, position in zip(images, positions, strict=True)
        ]
        return torch.stack(altered), labels, torch.tensor(positions)
