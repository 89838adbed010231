"""A loaded model, as an application calls it."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, List, Mapping, TypeVar, cast

from numpy.typing import ArrayLike

from slimcast_client.runtimes.choice import ENGINES_FOLDER, prepare_engine, writable_folders
from slimcast_client.runtimes.errors import InferenceError, InputError, StaleEngineError
from slimcast_client.runtimes.feeds import conform
from slimcast_client.runtimes.interface import ModelFiles, Session, Tensors
from slimcast_client.runtimes.loading import load
from slimcast_client.runtimes.names import require_known
from slimcast_client.serving.answers import Prediction, Seen, batch_of, seen_in
from slimcast_client.serving.counting import Counter
from slimcast_client.usage.meter import Meter
from slimcast_client.vision.boxes import THRESHOLD
from slimcast_client.vision.detections import Detection
from slimcast_client.vision.images import AnyImage, open_image
from slimcast_client.vision.masks import Mask
from slimcast_codec.packages.description import TaskName

log = logging.getLogger(__name__)
Self = TypeVar("Self", bound="Model")

CALLS: dict[TaskName, str] = {
    "classifier": "call classify",
    "detector": "call detect, which gives each object's box and any mask",
    "segmenter": "call segment",
}


class Model:
    """A release loaded in one runtime, after passing its self-test there.

    It needs no file once it is constructed, and several threads may call it at once. With a
    `meter`, it counts its calls and their answers.
    """

    def __init__(
        self, release: Path, *, runtime: str, cache: Path, meter: Meter | None = None
    ) -> None:
        require_known(runtime)
        source = ModelFiles.of(release, release / ENGINES_FOLDER, cache)
        self.description = source.description
        self.runtime = runtime
        self.sha256 = source.sha256
        self._session: Session | None = _load_or_rebuild(runtime, source)
        self._counter = Counter(meter, self.description) if meter else None

    def __call__(
        self, inputs: ArrayLike | Mapping[str, ArrayLike] | None = None, /, **named: ArrayLike
    ) -> Any:
        """Run the model on an array, or on arrays by input name, with no preprocessing.

        Returns the output, or a dict of outputs by name if there are several. Raises
        `SlimcastError` if an input has the wrong name, shape or type. Integers are never converted
        to floats, because raw pixels would then give wrong answers with no error.
        """
        if inputs is not None and named:
            raise InputError(
                "Some inputs were passed by position and others by name; pass them all by name."
            )
        outputs = self.run(named if inputs is None else inputs)
        return next(iter(outputs.values())) if len(outputs) == 1 else outputs

    def run(
        self, inputs: ArrayLike | Mapping[str, ArrayLike], *, to_decode: bool = False
    ) -> Tensors:
        """Run the model as a call does, but always return a dict of the outputs by name.

        Set `to_decode` if the outputs will be passed to `decode`, so that their answers are counted
        there and not twice.
        """
        session = self._session
        if session is None:
            raise InferenceError("The model has been closed; load it again.")
        feed, counter = conform(self.description.inputs, inputs), self._counter
        return counter.run(session, feed, not to_decode) if counter else session.run(feed)

    def prepare(self, image: AnyImage, *, channels: str | None = None) -> Any:
        """Return the model's input for an image, preprocessed as it was when packing.

        An image is a path, a PIL image, or a camera's array with its `channels`: "rgb" or "bgr".
        A model with a second input, such as the image's size, gets a dict of all its inputs.
        """
        feed = batch_of(self.description, open_image(image, channels))
        return next(iter(feed.values())) if len(feed) == 1 else feed

    def classify(
        self, image: AnyImage, top: int = 5, *, channels: str | None = None
    ) -> list[Prediction]:
        """Return a classifier's `top` classes for an image, most probable first.

        The image is given as for `prepare`. Raises `SlimcastError` for a model of another task.
        """
        return cast(List[Prediction], self._see(image, channels, "classifier", top=top))

    def detect(
        self, image: AnyImage, threshold: float = THRESHOLD, *, channels: str | None = None
    ) -> list[Detection]:
        """Return the objects in an image that score over `threshold`, highest score first.

        The image is given as for `prepare`, and coordinates are in its own pixels. Raises
        `SlimcastError` for a model that is not a detector.
        """
        return cast(List[Detection], self._see(image, channels, "detector", threshold))

    def segment(self, image: AnyImage, *, channels: str | None = None) -> Mask:
        """Return the class of each pixel of an image, as (height, width), with -1 for none.

        The image is given as for `prepare`. Raises `SlimcastError` for a model of another task.
        """
        return cast(Mask, self._see(image, channels, "segmenter"))

    def _see(
        self,
        image: AnyImage,
        channels: str | None,
        task: TaskName,
        threshold: float = THRESHOLD,
        top: int = 1,
    ) -> Seen:
        if (own := self.description.task) != task:
            advice = CALLS.get(own, f"call it on arrays, or pack it with --task {task}")
            raise InputError(f"This model is not a {task}; {advice}.")
        picture = open_image(image, channels)
        outputs = self.run(batch_of(self.description, picture), to_decode=True)
        return self.decode(outputs, picture.size, threshold, top)

    def decode(self, outputs: Tensors, size: tuple[int, int], threshold: float, top: int) -> Seen:
        """Turn the outputs for an image of this width and height into its answer, and count it."""
        counter = self._counter
        try:
            seen = seen_in(self.description, outputs, size, threshold, top)
        except InferenceError:
            if counter:
                counter.saw_no_numbers()
            raise
        if counter:
            counter.saw(seen)
        return seen

    def close(self) -> None:
        """Free the model's memory now, without waiting for garbage collection."""
        session, self._session = self._session, None
        if session is not None:
            session.close()
            if self._counter:
                self._counter.meter.flush()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _load_or_rebuild(runtime: str, source: ModelFiles) -> Session:
    """Load the model. A missing engine is built by a child, never in the application's process."""
    try:
        return load(runtime, source)
    except StaleEngineError as reason:
        log.warning("%s Building one, which can take minutes.", reason)
    release = source.release
    with writable_folders(release, source.cache) as (engines, cache):
        if engines != source.engines:
            log.warning(
                "%s is read-only or not this user's, so the engine will not be kept; "
                "run `slimcast-device bench` once as the folder's owner.",
                release,
            )
        prepare_engine(release, runtime, engines, cache)
        return load(runtime, replace(source, engines=engines))
