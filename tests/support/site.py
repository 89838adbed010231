"""An operator with a key, a store and devices, all driven through the public API."""

import sys

from slimcast_client import Device, Link
from slimcast_codec.files import file_sha256
from slimcast_codec.packages.bundle import write_bundle
from slimcast_codec.packages.package import Package
from slimcast_codec.releases.records import SOLE, Blob, Member
from slimcast_codec.releases.targets import parse_targets
from slimcast_server import publishing
from tests.support.packages import tiny_package

NAME = "model"
DEVICE_COMMAND = [sys.executable, "-m", "slimcast_client"]


def _blob(path):
    return Blob(file_sha256(path), path.stat().st_size)


class Site:
    def __init__(self, folder, store):
        self.folder, self.store = folder, str(store)
        self.pair = publishing.keygen(folder / "release")
        self._packages = 0

    def package(self, seed=0, **options):
        self._packages += 1
        return tiny_package(self.folder / f"{self._packages}.slim", seed, **options)

    def bundle(self, files=None, **parts):
        """Bundle packages, or new ones of these seeds, with `files`: their bytes by name."""
        from slimcast_server import packing

        parts = {name: self.package(p) if isinstance(p, int) else p for name, p in parts.items()}
        self._packages += 1
        (folder := self.folder / f"files-{self._packages}").mkdir()
        for name, data in (files or {}).items():
            (folder / name).write_bytes(data)
        return packing.bundle(parts, folder.with_suffix(".slim"), files=folder.iterdir()).path

    def varied(self, variants, files=None):
        """Join packages, or new ones of these seeds, by "TARGET", "PART/TARGET" or "PART/"."""
        self._packages += 1
        path, sources = self.folder / f"varied-{self._packages}.slim", []
        for key, given in variants.items():
            part, _, target = key.rpartition("/")
            file = self.package(given) if isinstance(given, int) else given
            with Package(file) as package:
                model = Blob(package.model_sha256, package.model_bytes)
            target = parse_targets(target)[0] if target else None
            sources.append((Member(part or SOLE, _blob(file), model, target), file))
        for name, data in (files or {}).items():
            (file := path.with_suffix(f".{name}")).write_bytes(data)
            sources.append((Member(name, _blob(file)), file))
        with path.open("wb") as out:
            write_bundle(out, sources)
        return path

    def do(self, action, *arguments, **options):
        """Call one of the functions that take a store, a name and a key."""
        return action(self.store, NAME, *arguments, **{"key": self.pair.private, **options})

    def publish(self, package, **options):
        """Publish a file, or a new package of this seed, and return the release's id."""
        path = self.package(package) if isinstance(package, int) else package
        publishing.publish(path, self.store, NAME, **{"key": self.pair.private, **options})
        return file_sha256(path)

    def roles(self, channel="stable"):
        listing = publishing.releases(self.store, NAME, channel=channel)
        return {each.release: each.role for each in listing}

    def device(self, device="device"):
        return Device(self.folder / device)

    def update(self, device="device", **options):
        options = {"trust": self.pair.public, "link": Link(patience=0), **options}
        return self.device(device).update(self.store, NAME, device_id=device, **options)

    def update_command(self, device="device", *options):
        place = ["--trust", self.pair.public, "--dir", self.folder / device]
        return [*DEVICE_COMMAND, "update", self.store, NAME, *place, *options]
