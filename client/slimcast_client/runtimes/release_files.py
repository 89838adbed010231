"""The names of the files in a release's folder."""

import re
from pathlib import Path

from slimcast_codec.releases.records import SHA256

MODEL_FILE, PACKAGE_FILE, MANIFEST_COPY = "model.onnx", "package.slim", "manifest.json.zst"
# In a bundle: a folder for each part, like a release's own, and the one that applications read.
PARTS, FILES = "parts", "files"
# A release's id, and if it has variants, a mark of those that the folder holds.
RELEASE_FOLDER = re.compile(rf"({SHA256.pattern})(-[0-9a-f]{{12}})?")


def model_file(place: Path) -> Path:
    """Return the ONNX file of the package in `place`. A part's lies with its bundle's files."""
    release = place.parent.parent
    if place.parent.name == PARTS and RELEASE_FOLDER.fullmatch(release.name):
        return release / FILES / f"{place.name}.onnx"
    return place / MODEL_FILE
