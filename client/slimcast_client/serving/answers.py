"""A model's outputs for one image, in its task's own terms."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, List, Optional, Union, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slimcast_client.runtimes.errors import InferenceError, InputError
from slimcast_client.runtimes.interface import Tensors
from slimcast_client.vision.boxes import Boxes
from slimcast_client.vision.candidates import Candidates
from slimcast_client.vision.detections import Detection, detections
from slimcast_client.vision.drawing import with_boxes, with_mask
from slimcast_client.vision.images import Picture, as_pil
from slimcast_client.vision.inputs import feed_of, image_port
from slimcast_client.vision.instances import InstanceMask, instance_masks
from slimcast_client.vision.masks import Mask, mask_in_image, masks_of
from slimcast_client.vision.preprocessing import Placement
from slimcast_codec.packages.description import Description, Preprocessing


@dataclass(frozen=True)
class Prediction:
    """One class that `classify` returns, with its number, its name and its probability."""

    index: int
    name: Optional[str]  # None when the package has no class names
    probability: float


TASKS = ("classifier", "detector", "segmenter")  # those whose outputs `seen_in` decodes
Seen = Union[List[Prediction], List[Detection], Mask]  # the answer for one image, by its task


def batch_of(described: Description, picture: Picture) -> Tensors:
    """Return the model's inputs, by name. A model with a fixed batch of several gets copies."""
    feed = feed_of(picture, _preprocessing(described), described.inputs)
    if (copies := _batch(described)) == 1:
        return feed
    return {name: a.repeat(copies, 0) if a.ndim > 1 else a for name, a in feed.items()}


def top_classes(described: Description, scores: NDArray[Any], top: int) -> list[Prediction]:
    """Rank one sample's row of a classifier's output."""
    probabilities = scores.astype(np.float64).ravel()
    if described.scores != "probabilities":
        probabilities = np.exp(probabilities - probabilities.max())
        probabilities /= probabilities.sum()
    if not np.isfinite(probabilities).all():
        raise InferenceError("The model's scores are not numbers; check the input's range.")
    names = dict(enumerate(described.class_names))
    order = np.argsort(-probabilities, kind="stable")
    best = order[are_kept(described, order)][:top].tolist()
    return [Prediction(index, names.get(index), float(probabilities[index])) for index in best]


def detections_in(
    described: Description, outputs: Tensors, image: tuple[int, int], threshold: float
) -> list[Detection]:
    """Decode the outputs of `batch_of` an image of this width and height."""
    boxes, masks = boxes_in(described, outputs, image, threshold)
    return detections(boxes, described.class_names, masks)


def boxes_in(
    described: Description, outputs: Tensors, image: tuple[int, int], threshold: float
) -> tuple[Boxes, list[InstanceMask]]:
    """Return the boxes in the image's own pixels, and their masks if the model gives any."""
    how, head = _preprocessing(described), described.head
    assert head is not None
    if not 0 <= threshold <= 1:
        raise InputError(f"A threshold is from 0 to 1, not {threshold}.")
    candidates = Candidates(head, outputs, (how.width, how.height), 0, _batch(described))
    boxes, place = candidates.boxes(threshold), Placement.of(image, how)
    boxes = boxes[are_kept(described, boxes.classes)].in_image(place)
    if not head.prototypes:
        return boxes, []
    return boxes, instance_masks(boxes, candidates.prototypes(), candidates.size, place)


def mask_in(described: Description, outputs: Tensors, image: tuple[int, int]) -> Mask:
    """Decode the outputs of `batch_of` an image of this width and height."""
    how, maps = _preprocessing(described), described.maps
    assert maps is not None
    if np.isnan(outputs[maps.output]).any():
        raise InferenceError("The model's maps are not numbers; check the input's range.")
    return mask_in_image(masks_of(maps, outputs[maps.output])[0], Placement.of(image, how), how)


def seen_in(
    described: Description, outputs: Tensors, image: tuple[int, int], threshold: float, top: int
) -> Seen:
    """Decode the outputs for an image as a detector's, a segmenter's or else a classifier's."""
    if described.task == "detector":
        return detections_in(described, outputs, image, threshold)
    if described.task == "segmenter":
        return mask_in(described, outputs, image)
    (scores,) = outputs.values()
    return top_classes(described, scores[0], top)


def as_json(described: Description, seen: Seen) -> dict[str, list[dict[str, Any]]]:
    """Return the "boxes", the "areas" or the "classes", as values that `json.dumps` can write."""
    if isinstance(seen, np.ndarray):
        names, counts = dict(enumerate(described.class_names)), np.bincount(seen[seen >= 0])
        largest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        shares = (counts / seen.size).tolist()
        return {"areas": [{"index": i, "name": names.get(i), "share": shares[i]} for i in largest]}
    if described.task == "detector":
        return {"boxes": [each.as_json() for each in cast(List[Detection], seen)]}
    return {"classes": [asdict(each) for each in seen]}


def drawn(described: Description, picture: Picture, seen: Seen) -> Image.Image:
    """Return a copy of the picture with its answer on it. A classifier's is its best class."""
    if isinstance(seen, np.ndarray):
        return with_mask(as_pil(picture), seen)
    if described.head is None:
        whole, best = (0, 0, *picture.size), cast(List[Prediction], seen)[:1]
        labels = [Detection(whole, each.probability, each.index, each.name) for each in best]
        return with_boxes(as_pil(picture), labels)
    return with_boxes(as_pil(picture), cast(List[Detection], seen), described.head.skeleton)


def _batch(described: Description) -> int:
    port = image_port(described.inputs)
    return (port and port.fixed_batch) or 1


def are_kept(described: Description, classes: NDArray[Any]) -> Any:
    return np.isin(classes, described.kept_classes) if described.kept_classes else slice(None)


def _preprocessing(described: Description) -> Preprocessing:
    if described.preprocessing is None or not image_port(described.inputs):
        raise InputError(
            "The package does not say how an image becomes the model's input; "
            "pass tensors, or pack it again with --preprocess."
        )
    return described.preprocessing
