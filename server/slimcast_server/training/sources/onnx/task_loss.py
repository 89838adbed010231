"""A task's own loss in torch, from the weights that the task gives to each output value."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.fidelity import LEAST_PROBABILITY, Measure, Odds
from slimcast_server.training.loop import feature_error
from slimcast_server.training.models import holding_choices, noting_choices
from slimcast_server.training.sources.onnx.program import Program

TINY = 1e-12  # keeps a logarithm finite where a sigmoid has run out of precision


class TaskLoss(nn.Module):
    """Compares two trunks' outputs by what the `tail` makes of them.

    A plain value counts by its weighted squared error. A probability counts by its KL, which is
    the same for a small error, and stays sound for a large one.
    """

    def __init__(self, tail: Program, measure: Measure) -> None:
        super().__init__()
        self.tail, self._measure = tail, measure
        read = {*tail.outputs, *(name for call in tail.calls for name in call.inputs)}
        # These feed something that could not be imported, such as a second stage after an NMS.
        self._unread = [place for place, name in enumerate(tail.inputs) if name not in read]

    def forward(self, ends: Sequence[Tensor], original: Sequence[Tensor]) -> Tensor:
        with torch.autocast(ends[0].device.type, enabled=False):
            with noting_choices(self.tail) as made:
                wanted = self._decoded([each.detach() for each in original])
            with holding_choices(self.tail, made):
                got = self._decoded(ends)
            terms = [feature_error(ends[n].float(), original[n].float()) for n in self._unread]
            for odds, weights, p, q in self._pieces(wanted, got):
                errors = (q - p).square() if odds is None else _divergences(odds, p, q)
                terms.append((weights * errors).sum())
            return torch.stack(terms).sum()

    def whitened(self, ends: Sequence[Tensor]) -> list[Tensor]:
        """Return tensors in which a small change costs its plain squared error."""
        decoded, found = self._decoded(ends), []
        for odds, weights, p, q in self._pieces([each.detach() for each in decoded], decoded):
            if odds is not None:
                weights, q = weights * _logs(odds, p).exp() / 2, _logs(odds, q)
            found.append(weights.sqrt() * q)
        return found

    def _decoded(self, ends: Sequence[Tensor]) -> Sequence[Tensor]:
        return tuple(self.tail(*(end.float() if end.is_floating_point() else end for end in ends)))

    def _pieces(
        self, wanted: Sequence[Tensor], got: Sequence[Tensor]
    ) -> Iterator[tuple[Odds | None, Tensor, Tensor, Tensor]]:
        """Yield each stretch of probabilities with the weights of its KL, and then the rest."""
        names = self.tail.outputs
        found = self._measure.weights(
            {n: p.cpu().numpy() for n, p in zip(names, wanted, strict=True)}
        )
        for name, p, q in zip(names, wanted, got, strict=True):
            weights = torch.tensor(np.broadcast_to(found[name], p.shape), dtype=p.dtype).to(
                p.device
            )
            for odds in self._measure.odds.get(name, ()):
                yield (
                    odds,
                    _for_kl(odds, weights[odds.where], p[odds.where]),
                    p[odds.where],
                    q[odds.where],
                )
                weights[odds.where] = 0
            if weights.any():
                yield None, weights, p, q


def _logs(odds: Odds, values: Tensor) -> Tensor:
    """Return log-probabilities. A sigmoid's have a new first axis, for yes and for no."""
    if odds.axis is not None:
        logits = values if odds.holds == "logits" else (values + TINY).log()
        return (logits / odds.temperature).log_softmax(odds.axis)
    if odds.holds == "logits":
        return nn.functional.logsigmoid(torch.stack([values, -values]))
    return (torch.stack([values, 1 - values]) + TINY).log()


def _divergences(odds: Odds, p: Tensor, q: Tensor) -> Tensor:
    logs = _logs(odds, p)
    return logs.exp() * (logs - _logs(odds, q))


def _for_kl(odds: Odds, weights: Tensor, p: Tensor) -> Tensor:
    """KL is half a logit's squared error times its uncertainty, p (1 - p)."""
    is_sigmoids = odds.axis is None and odds.holds == "probabilities"
    probabilities = p if is_sigmoids else _logs(odds, p).exp()[0 if odds.axis is None else ...]
    probabilities = probabilities.clamp(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    uncertainties = probabilities * (1 - probabilities)
    if odds.axis is None:
        return 2 * weights * (uncertainties if is_sigmoids else 1 / uncertainties)
    rate = weights.sum(odds.axis, keepdim=True) / uncertainties.sum(odds.axis, keepdim=True)
    return 2 * odds.temperature**2 * rate
