"""Choices, such as a DETR's of its queries, which one model can be made to take from another.

The least change of a model reorders what it chooses. With the original's choices held, all its
later tensors line up with the original's, and so can be compared and learned from.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn


class Chooser(nn.Module):
    """The places of the `count` largest or smallest values along an axis, in order."""

    def __init__(self, axis: int, count: int, largest: bool) -> None:
        super().__init__()
        self.axis, self.count, self.largest = axis, count, largest

    def forward(self, x: Tensor) -> Tensor:
        return x.topk(self.count, self.axis, self.largest).indices


class TopK(nn.Module):
    """The values that a `Chooser` picks, and their places."""

    def __init__(self, choice: Chooser) -> None:
        super().__init__()
        self.choice = choice

    def forward(self, x: Tensor) -> list[Tensor]:
        places = self.choice(x)
        return [x.gather(self.choice.axis, places), places]


@contextmanager
def noting_choices(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that gains each choice that the model makes, by its layer's name."""
    made: dict[str, Tensor] = {}
    with _at_choices(model, made.setdefault):
        yield made


@contextmanager
def holding_choices(model: nn.Module, made: Mapping[str, Tensor]) -> Iterator[None]:
    """Have the model take the choices that were `made`, in place of its own."""
    with _at_choices(model, lambda name, own: made[name].view_as(own)):
        yield


@contextmanager
def _at_choices(model: nn.Module, choose: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, Chooser):
                hook = layer.register_forward_hook(lambda _, __, own, n=name: choose(n, own))
                hooks.enter_context(hook)
        yield
