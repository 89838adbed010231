"""An optimiser for a trained model whose batch norms have been folded into its filters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM, SQUARES = 0.8, 0.99
# The polynomial of Jordan and others' Muon, which takes every singular value to about 1.
NEWTON_SCHULZ, TURNS = (3.4445, -4.7750, 2.0315), 4
BIAS_SHARE = 0.3  # of its filter's length, by which a bias moves at a rate of 1
TINY = 1e-20


class Filterwise(torch.optim.Optimizer):
    """Moves each filter by a share of its own length, since folding leaves them at any scale.

    A layer's step is its momentum made orthogonal, as in Muon, so that directions in which the
    inputs vary little are learned as fast as the rest. All other parameters take Adam's step.
    """

    def __init__(self, model: nn.Module, rate: float, precision: torch.dtype) -> None:
        super().__init__(model.parameters(), {"lr": rate})
        self._model, self._precision = model, precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate = self.param_groups[0]["lr"]
        for parameter, lengths, mixes in self._scales():
            if (gradient := parameter.grad) is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(mean=torch.zeros_like(parameter), step=torch.zeros(()))
            state["step"] += 1
            mean = state["mean"].lerp_(gradient, 1 - MOMENTUM)
            if mixes:
                step = self._orthogonal(gradient.lerp(mean, MOMENTUM).mul_(lengths))
            else:
                squares = state.setdefault("squares", torch.zeros_like(parameter))
                squares.lerp_(gradient.square(), 1 - SQUARES)
                count = state["step"].item()
                spread = (squares / (1 - SQUARES**count)).sqrt_().add_(TINY)
                step = mean / (spread * (1 - MOMENTUM**count))
            parameter.addcmul_(step, lengths, value=-rate)

    def _scales(self) -> Iterator[tuple[Tensor, Tensor, bool]]:
        """Yield each parameter, what its step is a share of, and whether it mixes channels."""
        for layer in self._model.modules():
            own = dict(layer.named_parameters(recurse=False))
            filters = own.pop("coefficients", own.get("weight"))
            if filters is not None and filters.ndim > 1:
                own.pop("weight", None)
                side = int(getattr(layer, "transposed", False))
                others = [axis for axis in range(filters.ndim) if axis != side]
                lengths = torch.linalg.vector_norm(filters, dim=others, keepdim=True)
                mixes = getattr(layer, "groups", 1) == 1
                yield (
                    filters,
                    lengths * (1 if mixes else (lengths.numel() / filters.numel()) ** 0.5),
                    mixes,
                )
                if "bias" in own and len(own["bias"]) == lengths.numel():
                    yield own.pop("bias"), BIAS_SHARE * lengths.flatten(), False
            for parameter in own.values():
                yield parameter, parameter.square().mean().sqrt(), False

    def _orthogonal(self, step: Tensor) -> Tensor:
        order = sorted(range(1, step.ndim), key=step.stride, reverse=True)  # as in memory
        laid = step.permute(0, *order)
        rows = laid.flatten(1)
        x = (rows / (rows.norm() + TINY)).to(self._precision)
        x = x.T if (tall := len(x) > x.shape[1]) else x
        a, b, c = NEWTON_SCHULZ
        for _ in range(TURNS):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        laid.copy_((x.T if tall else x).reshape(laid.shape))
        return step
