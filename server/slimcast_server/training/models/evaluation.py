"""Measuring a model, in FP32 as its ONNX file computes."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from slimcast_server.training.observation import evaluating

EVALUATION_BATCH = 64
# Of an output's largest value. FP32 sums in another order differ by about 1e-6.
TOLERANCE = 1e-3


def predict(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the logits (images, classes) and labels (images,) of all batches, on the CPU."""
    device = next(model.parameters()).device
    with evaluating(model):
        pairs = [(model(images.to(device)).cpu(), labels) for images, labels in batches]
    logits, labels = zip(*pairs, strict=True)
    return torch.cat(logits), torch.cat(labels)


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    logits, labels = predict(model, batches)
    return (logits.argmax(1) == labels).double().mean().item()


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def agree(answer: np.ndarray, output: Tensor, rounding: float = 0.0) -> bool:
    """Say whether ONNX Runtime's answer is torch's, to within any known `rounding` too."""
    expected = output.numpy()
    margin = TOLERANCE * np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return answer.shape == expected.shape and np.allclose(
        answer, expected, rtol=0, atol=margin + rounding
    )
