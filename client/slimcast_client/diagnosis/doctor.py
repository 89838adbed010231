"""What this device has, what really runs on it, and the repair for each known trap."""

from __future__ import annotations

import platform
import shutil
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Iterator

from slimcast_client.install.targets import survey, targets_of
from slimcast_client.runtimes import installed
from slimcast_client.runtimes.choice import check_runtime
from slimcast_client.runtimes.names import FASTEST_FIRST
from slimcast_client.system.hardware import Hardware, this_machine
from slimcast_client.system.identity import device_identity
from slimcast_client.system.terminal import human_bytes
from slimcast_codec.releases.targets import listed

RUNS = "runs"
ENOUGH_DISK_BYTES = 500_000_000  # for three releases of a ResNet-18, each with its engine
EARLIEST_YEAR = 2025  # a Jetson without a battery starts in 1970, or when its image was made


@dataclass(frozen=True)
class Finding:
    topic: str
    detail: str
    repair: str | None = None  # None when all is well


def examine(directory: Path) -> list[Finding]:
    """Examine the device, trying each runtime in a child process. `directory` need not exist."""
    hardware = this_machine()
    failures = {name: check_runtime(name).reason for name in FASTEST_FIRST}
    return [
        _machine(hardware),
        _device_id(),
        _jetpack(hardware),
        Finding("Python", platform.python_version()),
        _numpy(hardware, onnx_runtime_works=not failures["cpu"]),
        _cuda(hardware),
        _cuda_python(hardware),
        _tensorrt(hardware),
        _onnx_runtime(hardware, works=not failures["cpu"]),
        *_runtimes(hardware, failures),
        Finding("Target", listed(targets_of(survey())) or "none, as no runtime suits the hardware"),
        _disk(directory),
        _clock(datetime.now(timezone.utc)),
    ]


def _machine(hardware: Hardware) -> Finding:
    size = f"{hardware.cores} cores, {human_bytes(hardware.memory_bytes)}"
    return Finding("Machine", f"{hardware.name}, {hardware.architecture}, {size}")


def _device_id() -> Finding:
    unknown = "none, as no serial number can be read; set device_id in the agent's configuration"
    return Finding("Device id", device_identity() or unknown)


def _jetpack(hardware: Hardware) -> Finding:
    if hardware.l4t is None:
        return Finding("JetPack", "not a Jetson")
    jetpack = hardware.jetpack or "unknown"
    repair = "Flash JetPack 5.1 or later." if jetpack == 4 else None
    return Finding("JetPack", f"{jetpack}, on Jetson Linux {hardware.l4t}", repair)


def _numpy(hardware: Hardware, onnx_runtime_works: bool) -> Finding:
    version = installed.version("numpy") or "unknown"
    vendors_build = hardware.l4t and installed.version("onnxruntime-gpu")
    if vendors_build and not onnx_runtime_works and not version.startswith("1."):
        repair = "NVIDIA's ONNX Runtime may be built for numpy 1; run `pip install 'numpy<2'`."
        return Finding("numpy", version, repair)
    return Finding("numpy", version)


def _cuda(hardware: Hardware) -> Finding:
    if hardware.gpu:
        return Finding("CUDA", f"{hardware.gpu.cuda}, on {hardware.gpu.name}")
    repair = "Add this user to the groups video and render; give Docker `--runtime nvidia`."
    return Finding("CUDA", "the CUDA driver finds no GPU", repair if hardware.l4t else None)


def _cuda_python(hardware: Hardware) -> Finding:
    version = installed.version("cuda-bindings", "cuda-python")
    cuda = hardware.gpu and _major(hardware.gpu.cuda)
    if version is None:
        needed = cuda and installed.version("tensorrt")
        repair = "Install Slimcast's [tensorrt] extra."
        return Finding("cuda-python", "not installed", repair if needed else None)
    if cuda and _major(version) > cuda:
        pin = "==11.8.2" if cuda == 11 else f"<{cuda + 1}"
        repair = f"cuda-python is newer than the driver; run `pip install 'cuda-python{pin}'`."
        return Finding("cuda-python", version, repair)
    return Finding("cuda-python", version)


def _tensorrt(hardware: Hardware) -> Finding:
    version = installed.version("tensorrt", "tensorrt-cu12", "tensorrt-cu13")
    if version is None and hardware.l4t:
        repair = (
            "Run `sudo apt install python3-libnvinfer`, and make the virtual environment from "
            "the system's Python with --system-site-packages."
        )
        return Finding("TensorRT", "not installed for this Python", repair)
    return Finding("TensorRT", version or "not installed")


def _onnx_runtime(hardware: Hardware, works: bool) -> Finding:
    builds = {name: installed.version(name) for name in ("onnxruntime", "onnxruntime-gpu")}
    detail = " and ".join(f"{name} {version}" for name, version in builds.items() if version)
    if installed.gpu_build_is_shadowed():
        return Finding("ONNX Runtime", detail, f"{installed.SHADOWED}; {installed.UNSHADOW}.")
    cpu_build = tuple(map(int, (builds["onnxruntime"] or "0").split(".")[:2]))
    if hardware.l4t and not works and cpu_build >= (1, 21):
        repair = "From 1.21 it aborts when cores are offline; run `pip install 'onnxruntime<1.21'`."
        return Finding("ONNX Runtime", detail, repair)
    return Finding("ONNX Runtime", detail or "not installed")


def _runtimes(hardware: Hardware, failures: dict[str, str]) -> Iterator[Finding]:
    """Report each runtime. One that works is enough, if it uses the GPU where there is one."""
    for name, reason in failures.items():
        yield Finding(name, f"does not run. {reason}" if reason else RUNS)
    working = [name for name, reason in failures.items() if not reason]
    if not working:
        yield Finding("Fastest", "none", "Install one of the runtimes above.")
    elif hardware.gpu and working == ["cpu"]:
        yield Finding("Fastest", "cpu", "The GPU is unused; repair one of the runtimes above.")
    else:
        yield Finding("Fastest", working[0])


def _disk(directory: Path) -> Finding:
    directory = directory.absolute()
    existing = next(folder for folder in (directory, *directory.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    repair = "Free some space, or keep models on another disk with --dir."
    detail = f"{human_bytes(free)} free in {existing}"
    return Finding("Disk", detail, repair if free < ENOUGH_DISK_BYTES else None)


def _clock(now: datetime) -> Finding:
    repair = "TLS and S3 refuse a wrong clock; run `sudo timedatectl set-ntp true`."
    return Finding(
        "Clock", f"{now:%Y-%m-%d %H:%M} UTC", repair if now.year < EARLIEST_YEAR else None
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])
