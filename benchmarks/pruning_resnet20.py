"""Pruning at half the MACs: the methods beside their peers, CURL's ablations, and the whole chain.

    python benchmarks/pruning_resnet20.py DATA -o FOLDER [methods] [chain] [ablations]

DATA is a folder with train/ and test/. Run it again to resume. With a GPU, the schedules are the
papers' 200 epochs. FOLDER may be that of bases_resnet20.py, whose dense model is then used.
"""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import click
import numpy as np
import torch
import torch_pruning
from bases_resnet20 import on_a_device, trained
from msgspec import structs
from torch.nn.functional import cross_entropy

from slimcast_server import pruning, training
from slimcast_server.pruning import Budget, Method, MixupDistillation, Trainer
from slimcast_server.pruning.budget import descend
from slimcast_server.pruning.importance.criteria import weight_sums
from slimcast_server.pruning.methods.curl import cuttable, plan
from slimcast_server.pruning.methods.recovery import LONG_RECOVERY, REFINING_EPOCHS
from slimcast_server.pruning.widths import knobs_for
from slimcast_server.training import FINE_TUNING, Images, Settings
from slimcast_server.training.hardware import World
from slimcast_server.training.loop.losses import classification
from slimcast_server.training.models.evaluation import predict
from slimcast_server.training.run_folder import ONNX, WEIGHTS

HALF = Budget(0.5)
ON_GPU = torch.cuda.is_available()
PEERS = {
    "L1": partial(torch_pruning.importance.MagnitudeImportance, p=1),
    "FPGM": torch_pruning.importance.FPGMImportance,
}
FEW_IMAGES, FEW_EPOCHS = 100, 200 if ON_GPU else 25  # of each class


class Experiments:
    """All start from the dense run, and train on `epochs` times the number of training images."""

    def __init__(self, data: Path, folder: Path, epochs: int) -> None:
        self.data, self.folder, self.epochs = data, folder, epochs
        self.dense = training.load_run(folder / "dense")
        self.splits = splits = training.load_splits(data).validating()
        self.images = partial(Images, how=self.dense.preprocessing, labels=splits.targets)
        self.test = self.images(splits.test)
        self.validation = self.images(splits.validation).in_order(64)
        self.train = self.images(splits.train, shift=Settings().shift, flip=True)
        self.proxy = self.train.spread(256)
        self.channels = pruning.analyse(self.dense.module, self.proxy.whole())

    def methods(self) -> Iterator[dict]:
        yield self.row("dense", self.dense.module)
        yield self.row("curl", self.pruned("curl"))
        for name in PEERS:
            yield self.row(f"Torch-Pruning {name}", self.fine_tuned(name, self.by_peer(name)))
        yield self.row("uniform widths", self.fine_tuned("uniform", self.uniform()))
        for name in ("weak-layer", "adjust"):
            yield self.row(name, self.pruned(name))

    def chain(self) -> Iterator[dict]:
        self.pruned("curl")
        run, dense_bytes = self.folder / "chain", (self.folder / "dense" / ONNX).stat().st_size
        yield trained(self.folder / "curl", self.data, run, Settings(bases=3, epochs=self.epochs))
        ratio, tiny = 50 * (run / ONNX).stat().st_size / dense_bytes, self.folder / "for-ratio"
        settings = Settings(bases=3, ratio=ratio, epochs=round(2.5 * self.epochs))
        yield trained(self.folder / "curl", self.data, tiny, settings)
        for each, times in ((run, None), (run, 30), (run, 50), (tiny, None)):
            row = on_a_device(each, self.data, self.test, times and dense_bytes // times)
            yield row | {"times smaller": round(dense_bytes / row["bytes"], 1)}

    def ablations(self) -> Iterator[dict]:
        model, groups = self.dense.module, cuttable(self.channels)
        criteria = {
            "random": np.random.default_rng(0).random(self.channels.units),
            "weight sum": weight_sums(model, self.channels),
            "loss change": self.loss_changes(groups),
            "KL, gradient estimate": self.scores(groups, "gradient"),
            "KL": self.kl,
        }
        for name, scores in criteria.items():
            for budget in (Budget(0.8), HALF):
                yield self.row(f"{name}, no recovery", self.cut(groups, scores, budget))
        inside = [group for group in groups if len(group.producers) == 1]
        few = [s for label in range(len(self.splits.classes)) for s in self.of_class(label)]
        images = self.images(
            replace(self.splits.train, names=few), shift=Settings().shift, flip=True
        )
        both = MixupDistillation(model, labelled=True)
        for name, loss, where in (
            ("both, cut inside blocks only", both, inside),
            ("plain", classification, groups),
            ("mixup", mixup, groups),
            ("distillation", MixupDistillation(model, labelled=True, mixing=False), groups),
            ("both", both, groups),
        ):
            smaller = self.cut(where, self.kl, HALF)
            trainer = replace(self.trainer(images, 32, FEW_EPOCHS), loss=loss)
            trainer.fit(smaller, name, score=None)
            yield self.row(f"few images: {name}", smaller)
        pruning.refine(smaller, model, images, replace(trainer, score=None), 32)
        yield self.row("few images: both, then refined labels", smaller)

    def row(self, name: str, model: torch.nn.Module) -> dict:
        cost = pruning.analyse(model, self.proxy.whole()).cost
        return {
            "model": name,
            "MACs": f"{cost.macs / self.channels.cost.macs:.1%}",
            "parameters": cost.parameters,
            "top-1": round(100 * training.accuracy(model, self.test.in_order(64)), 2),
        }

    def pruned(self, method: str) -> torch.nn.Module:
        """CURL's second step counts towards its epochs."""
        refines = method == "curl" and self.epochs > LONG_RECOVERY
        epochs = self.epochs - refines * round(REFINING_EPOCHS * self.epochs)
        if not (self.folder / method / WEIGHTS).exists():
            how = HALF, Method(method), Settings(epochs=epochs, max_drop=100)
            pruning.prune(self.folder / "dense", self.data, self.folder / method, *how)
        return training.load_run(self.folder / method).module

    def trainer(self, images: Images, batch_size: int, epochs: int) -> Trainer:
        loader = images.shuffled(batch_size, 0, World(torch.device("cpu")))
        recipe = structs.replace(FINE_TUNING, epochs=epochs)
        return Trainer(loader, recipe, score=lambda m: training.accuracy(m, self.validation))

    def fine_tuned(self, name: str, model: torch.nn.Module) -> torch.nn.Module:
        replace(self.trainer(self.train, 128, self.epochs), folder=self.folder).fit(model, name)
        return model

    def by_peer(self, name: str) -> torch.nn.Module:
        """At the ratio, the same in every layer, that comes nearest to half the MACs."""
        example = self.proxy.whole()[:1]

        def at(ratio: float) -> torch.nn.Module:
            model = copy.deepcopy(self.dense.module).cpu()
            torch_pruning.pruner.BasePruner(
                model, example, PEERS[name](), pruning_ratio=ratio, ignored_layers=[model.head]
            ).step()
            return model

        def miss(model: torch.nn.Module) -> float:
            return abs(pruning.analyse(model, example).cost.macs / self.channels.cost.macs - 0.5)

        return min(map(at, np.arange(0.24, 0.33, 0.01)), key=miss)

    def uniform(self) -> torch.nn.Module:
        """Every width scaled alike, by keeping its first channels."""
        knobs = knobs_for(self.channels, self.channels.free)
        ladders = [knob.rungs(1, 1) for knob in knobs.each]
        widths = descend(knobs, ladders, lambda k, _, high: -high / ladders[k][0], HALF)
        return pruning.resized(self.dense.module, self.channels, knobs.copies(widths))

    def cut(self, groups: list, scores: np.ndarray, budget: Budget) -> torch.nn.Module:
        copies = plan(self.channels, groups, scores, budget)
        return pruning.resized(self.dense.module, self.channels, copies)

    def scores(self, groups: list, scoring: str) -> np.ndarray:
        images = self.proxy.whole()
        return pruning.score_channels(
            self.dense.module, self.channels, groups, images, None, scoring
        )

    @cached_property
    def kl(self) -> np.ndarray:
        return self.scores(cuttable(self.channels), "exact")

    def loss_changes(self, groups: list) -> np.ndarray:
        def loss(units: list[int]) -> float:
            model = pruning.masked(self.dense.module, self.channels, self.channels.without(units))
            return cross_entropy(*predict(model, self.proxy.in_order(64))).item()

        changes, before = np.zeros(self.channels.units), loss([])
        for unit in np.concatenate([group.units for group in groups]):
            changes[unit] = abs(loss([unit]) - before)
        return changes

    def of_class(self, label: int) -> list:
        return [n for n in self.train.names if self.splits.targets[n] == label][:FEW_IMAGES]


def mixup(model: torch.nn.Module, batch: list) -> torch.Tensor:
    (images, labels), share = batch, torch.rand(()).item()
    outputs = model(images.lerp(images.roll(1, 0), share))
    return cross_entropy(outputs, labels).lerp(cross_entropy(outputs, labels.roll(1)), share)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(["methods", "chain", "ablations"]))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
@click.option("--model", default="resnet20", show_default=True)
@click.option("--dense-epochs", default=200 if ON_GPU else 12, show_default=True)
@click.option("--epochs", default=200 if ON_GPU else 4, show_default=True, help="After the cut.")
def main(
    data: Path, parts: tuple, output: Path, model: str, dense_epochs: int, epochs: int
) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    trained(model, data, output / "dense", Settings(epochs=dense_epochs))
    experiments = Experiments(data, output, epochs)
    for part in parts or ("methods", "chain", "ablations"):
        for row in getattr(experiments, part)():
            click.echo(f"| {' | '.join(map(str, row.values()))} |")


if __name__ == "__main__":
    main()
