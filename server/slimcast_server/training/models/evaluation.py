"""Measuring a classifier, in FP32 as its ONNX file computes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from slimcast_server.training.observation import evaluating


def predict(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> tuple[Tensor, Tensor]:
    """Return the logits (images, classes) and labels (images,) of all batches, on the CPU."""
    device = next(model.parameters()).device
    with evaluating(model):
        pairs = [(model(images.to(device)).cpu(), labels) for images, labels in batches]
    logits, labels = zip(*pairs, strict=True)
    return torch.cat(logits), torch.cat(labels)


def accuracy(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> float:
    return top1(*predict(model, batches))


def top1(logits: Tensor, labels: Tensor) -> float:
    return (logits.argmax(1) == labels).double().mean().item()


def parameter_count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
