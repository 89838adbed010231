"""A stretch of an ONNX graph as a torch module, which `torch.fx` can trace."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from slimcast_server.training.models import Chooser

LONGEST_NAME = 80


@dataclass(frozen=True)
class LayerCall:
    """One layer's turn. Its inputs and outputs are named as in the graph."""

    layer: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Program(nn.Module):
    """Calls its layers in order, and returns a tuple."""

    def __init__(
        self,
        calls: Sequence[tuple[str, nn.Module, Sequence[str], Sequence[str]]],
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        """Each call is a label, a layer that other calls may share, its inputs and its outputs."""
        super().__init__()
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.calls: list[LayerCall] = []
        self.labels: dict[str, str] = {}  # the graph's own name for each layer
        names: dict[nn.Module, str] = {}
        for label, layer, reads, makes in calls:
            if layer not in names:
                names[layer] = self._add(label, layer)
            self.calls.append(LayerCall(names[layer], tuple(reads), tuple(makes)))
        self._last_reader = {name: call for call in self.calls for name in call.inputs}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.run(dict(zip(self.inputs, inputs, strict=True)))

    def run(
        self, tensors: Mapping[str, Tensor], see: Callable[[str, Any], None] = lambda *_: None
    ) -> tuple[Tensor, ...]:
        """Run on tensors by name, and show `see` each one that is made."""
        live = dict(tensors)
        for call in self.calls:
            result = getattr(self, call.layer)(*(live[name] for name in call.inputs))
            for name in set(call.inputs).difference(self.outputs):
                if self._last_reader[name] is call:
                    del live[name]
            for place, name in enumerate(call.outputs):
                live[name] = result[place] if call.outputs[1:] else result
                see(name, live[name])
        return tuple(live[name] for name in self.outputs)

    @property
    def choices(self) -> dict[str, str]:
        """Name the graph's tensor that holds each `Chooser`'s places, by that layer's path."""
        made = {call.layer: call.outputs[-1] for call in self.calls}
        paths = (path for path, layer in self.named_modules() if isinstance(layer, Chooser))
        return {path: made[path.partition(".")[0]] for path in paths}

    def label_of(self, path: str) -> str:
        """Return the graph's name for a layer, or for one inside it."""
        return self.labels[path.partition(".")[0]]

    def in_own_words(self, text: str) -> str:
        """Put the graph's names for any layers that a text names."""
        return re.sub(r"\w+", lambda word: self.labels.get(word[0], word[0]), text)

    def _add(self, label: str, layer: nn.Module) -> str:
        """The name ends up in code that `torch.fx` writes, so it must be a plain identifier."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[-LONGEST_NAME:]
        name = f"{stem if stem[:1].isalpha() else 'node_' + stem}_{len(self.labels)}"
        self.labels[name] = label
        self.add_module(name, layer)
        return name
