"""A model as a run needs it, whatever it was loaded from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from torch import Tensor, nn
from torch.utils.data import DataLoader

from slimcast_server.fidelity import Recording, Task
from slimcast_server.graphs import Notes
from slimcast_server.training.data import Splits
from slimcast_server.training.loop import Loss, Recipe
from slimcast_server.training.run_folder import Card

Places = Mapping[str, Tensor]  # by layer: where its input's channels were before any cut


@dataclass(frozen=True)
class Stage:
    """What one stretch of a run trains on, for a `share` of the time that is left."""

    loader: DataLoader[Any]
    recipe: Recipe
    loss: Loss
    share: float
    score: Callable[[nn.Module], float] | None = None  # chooses the best epoch


class Source(ABC):
    """A run changes copies of `module`, and judges their exports against `original`."""

    module: nn.Module
    trained: bool
    original: onnx.ModelProto | None  # None unless the model knows the classes already
    original_bytes: int | None = None  # of the file that was given, if one was
    splits: Splits
    notes: Notes  # all that `pack`, or another run, would otherwise have to be told
    card: Card  # whose fingerprint covers only the model
    usual_rate: float  # of learning, before any allowance for the batch's size
    minutes: float | None = None
    fitting_samples: int  # how many it takes to score channels, or to fit layers by least squares

    @abstractmethod
    def samples(self, count: int, seed: int = 0) -> Tensor:
        """Return a batch of the model's inputs, from the training images."""

    @abstractmethod
    def stage(self, module: nn.Module, start: float, end: float, places: Places) -> Stage:
        """Plan the training of `module` from one share of the run to another."""

    @abstractmethod
    def export(self, module: nn.Module) -> onnx.ModelProto:
        """Return an ONNX model that is proved to compute what `module` does."""

    @abstractmethod
    def task_on(self, answers: Recording) -> Task:
        """Return the task with the labels of the test images, on which these are the answers."""

    @abstractmethod
    def save(self, module: nn.Module, notes: Notes, card: Card, folder: Path) -> Card:
        """Add what a finished run holds beside its ONNX file, and return its card."""

    def in_own_words(self, text: str) -> str:
        """Put the user's names for any of the module's layers that a text names."""
        return text

    def label_of(self, layer: str) -> str:
        return layer

    def weight_of(self, layer: str) -> str:
        """Return the name of the layer's weight in the export."""
        return f"{layer}.weight"
