"""The table (kinds of basis), curve (number of bases) and Grad-CAM maps of Jeong, Cho and Lee.

    python benchmarks/bases_table.py DATA -o FOLDER

With a GPU it follows the paper: VGG-16 and ResNet-18, 350 epochs each row. On a CPU it trains
ResNet-20 briefly on shrunken images. Run it again to resume. The picture needs scikit-image.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import torch
from msgspec.structs import replace
from PIL import Image, ImageDraw
from skimage.data import chelsea  # a cat, by Stefan van der Walt, CC0

from slimcast_client.system.terminal import echo_json, echo_table, json_option
from slimcast_client.vision.preprocessing import preprocess
from slimcast_server import training
from slimcast_server.training import Bases, Images, Parts, Recipe
from slimcast_server.training.hardware import World
from slimcast_server.training.sources.torch.networks import SMALL_IMAGES

# First, middle and last part, and the paper's top-1 on CIFAR-10 for VGG-16 and ResNet-18.
TABLE = {
    "dense/dense/dense": (93.83, 95.19),
    "dense/normal/normal": (92.66, 93.86),
    "dense/normal/uniform": (92.86, 93.33),
    "dense/uniform/normal": (92.54, 93.29),
    "dense/uniform/uniform": (92.52, 93.64),
    "dense/exponential/exponential": (89.51, 90.91),
    "normal/normal/normal": (91.36, 93.52),
    "sobel/normal/normal": (92.07, 93.69),
    "line/normal/normal": (90.55, 93.44),
    "dense/low-frequency/low-frequency": (None, None),
    "dense/learned/learned": (None, None),
}
MAPPED = ("sobel/normal/normal", "normal/normal/normal")
# The first two layers see only 5x5 pixels, so they can be shown more pixels than they trained on.
MAP_SIDE = 64
TILE = 128


@dataclass(frozen=True)
class Scale:
    models: tuple[str, ...]
    recipe: Recipe
    batch_size: int
    side: int
    shift: float


SCALES = {
    "paper": Scale(("vgg16", "resnet18"), training.PAPER, 256, side=32, shift=1 / 8),
    "reduced": Scale(("resnet20",), Recipe(epochs=1), 128, side=16, shift=1 / 16),
}


class Experiments:
    """Trains on images that are decoded once. Each model's checkpoint stays in its own folder."""

    def __init__(self, data: str, scale: Scale, recipe: Recipe, folder: Path) -> None:
        splits = training.load_splits(data).validating()
        how = replace(SMALL_IMAGES, height=scale.side, width=scale.side)
        images = Images(splits.train, how, splits.targets, scale.shift, splits.flip)
        self.batches = images.shuffled(scale.batch_size, recipe.seed, World(torch.device("cpu")))
        self.test = Images(splits.test, how, splits.targets).in_order(scale.batch_size)
        self.classes, self.recipe, self.folder = len(splits.classes), recipe, folder

    def trained(self, name: str, kinds: str, count: int = 3) -> torch.nn.Module:
        """The model after its last epoch."""
        click.echo(f"{name}, {kinds}, n = {count}", err=True)
        torch.manual_seed(self.recipe.seed)
        model = training.BUILT_IN[name](self.classes)
        parts = [
            None
            if kind == "dense"
            else Bases(4 if kind in ("sobel", "line") else count, kind, part)
            for part, kind in enumerate(kinds.split("/"))
        ]
        if any(parts):
            training.convert(model, Parts(*parts), trained=False)
        folder = self.folder / name / f"{kinds.replace('/', '_')}_{count}"
        training.fit(model, self.batches, self.recipe, folder=folder)
        return model

    def row(self, name: str, kinds: str, count: int = 3) -> dict:
        model = self.trained(name, kinds, count)
        papers = dict(zip(("vgg16", "resnet18"), TABLE[kinds], strict=True)) if count == 3 else {}
        return {
            "model": name,
            "first/middle/last": kinds,
            "n": None if kinds == "dense/dense/dense" else count,
            "parameters": training.parameter_count(model),
            "top-1": round(100 * training.accuracy(model, self.test), 2),
            "paper": papers.get(name),
        }


def grad_cam(model: torch.nn.Module, photo: Image.Image) -> list[np.ndarray]:
    """The maps (Selvaraju et al., 2017) of the first two convolutions, for the likeliest class."""
    outputs = []
    layers = [layer for layer in model.cpu().modules() if isinstance(layer, torch.nn.Conv2d)][:2]
    hooks = [layer.register_forward_hook(lambda _, __, y: outputs.append(y)) for layer in layers]
    pixels = preprocess(photo, replace(SMALL_IMAGES, height=MAP_SIDE, width=MAP_SIDE))
    gradients = torch.autograd.grad(model(torch.from_numpy(pixels)[None]).max(), outputs)
    for hook in hooks:
        hook.remove()
    maps = [
        (output * gradient.mean((2, 3), keepdim=True)).sum((0, 1)).relu().detach().numpy()
        for output, gradient in zip(outputs, gradients, strict=True)
    ]
    return [heat / (heat.max() or 1) for heat in maps]


def draw_maps(models: dict[str, torch.nn.Module], path: Path) -> None:
    photo = Image.fromarray(chelsea()).crop((75, 0, 375, 300))
    tiles = {"photo": photo}
    for kinds, model in models.items():
        for number, heat in enumerate(grad_cam(model, photo), 1):
            fire = (3 * heat[..., None] - np.arange(3)).clip(0, 1)  # black, red, yellow, white
            tiles[f"{kinds.split('/')[0]}, layer {number}"] = Image.fromarray(np.uint8(255 * fire))
    sheet = Image.new("RGB", (len(tiles) * (TILE + 4), TILE + 18), "white")
    for column, (title, tile) in enumerate(tiles.items()):
        sheet.paste(tile.resize((TILE, TILE), Image.Resampling.BOX), (column * (TILE + 4), 18))
        ImageDraw.Draw(sheet).text((column * (TILE + 4), 3), title, "black")
    sheet.save(path, optimize=True)


@click.command(help=__doc__)
@click.argument("data")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
@click.option(
    "--scale",
    "scale_name",
    type=click.Choice(list(SCALES)),
    default="paper" if torch.cuda.is_available() else "reduced",
)
@click.option("--epochs", type=int, help="Instead of the scale's own.")
@click.option(
    "--curve", type=click.Choice(["normal", "low-frequency", "learned"]), default="normal"
)
@json_option
def main(
    data: str, output: Path, scale_name: str, epochs: int | None, curve: str, as_json: bool
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    scale = SCALES[scale_name]
    recipe = replace(scale.recipe, epochs=epochs or scale.recipe.epochs)
    experiments = Experiments(data, scale, recipe, output)
    results: dict[str, list[dict]] = {"table": [], "curve": []}
    for name in scale.models:
        table = [experiments.row(name, kinds) for kinds in TABLE]
        models = {kinds: experiments.trained(name, kinds) for kinds in MAPPED}
        draw_maps(models, output / f"grad-cam-{name}.png")
        points = [experiments.row(name, f"dense/{curve}/{curve}", n) for n in range(1, 9)]
        results["table"] += table
        results["curve"] += [*points, table[0]]
    if as_json:
        echo_json(results)
        return
    for rows in results.values():
        echo_table([list(rows[0]), *(["-" if v is None else v for v in r.values()] for r in rows)])
        click.echo()


if __name__ == "__main__":
    main()
