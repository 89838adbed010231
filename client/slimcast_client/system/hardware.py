"""What this machine is, as far as that decides how a model runs."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

BOARD_FILE = Path("/proc/device-tree/model")
L4T_FILE = Path("/etc/nv_tegra_release")  # "# R36 (release), REVISION: 4.3, GCID: ..."
JETPACKS = {32: 4, 34: 5, 35: 5, 36: 6, 38: 7, 39: 7}  # by the major version of Jetson Linux
_MULTIPROCESSOR_COUNT = 16  # in the driver's enum CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    cuda: str  # the newest CUDA that its driver supports
    multiprocessors: int  # every Orin is called "Orin", and this tells the modules apart


@dataclass(frozen=True)
class Hardware:
    name: str  # the board's, or else the processor's
    architecture: str
    cores: int
    memory_bytes: int
    l4t: str | None  # the version of Jetson Linux, on a Jetson
    gpu: Gpu | None

    @property
    def jetpack(self) -> int | None:
        """JetPack's major version, if this is a Jetson whose Jetson Linux is known."""
        return jetpack_of(self.l4t)


def this_machine() -> Hardware:
    processor = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return Hardware(
        name=_read(BOARD_FILE).rstrip("\0") or (processor[1] if processor else "unknown"),
        architecture=platform.machine(),
        cores=os.cpu_count() or 1,
        memory_bytes=memory_bytes(),
        l4t=l4t_version(),
        gpu=first_gpu(),
    )


def l4t_version() -> str | None:
    l4t = re.search(r"R(\d+) .*REVISION: ([\d.]+)", _read(L4T_FILE))
    return f"{l4t[1]}.{l4t[2]}" if l4t else None


def jetpack_of(l4t: str | None) -> int | None:
    return JETPACKS.get(int(l4t.split(".")[0])) if l4t else None


def saturates_int8() -> bool:
    """Say whether this is an x86 processor without VNNI, whose fast INT8 sums can overflow."""
    flags = re.search(r"^flags\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return bool(flags and "vnni" not in flags[1])


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_figure(file: str, field: str) -> int | None:
    """A line such as "MemAvailable: 123 kB" of a file in /proc, in bytes."""
    line = re.search(rf"^{field}:\s*(\d+) kB", _read(Path(file)), re.MULTILINE)
    return int(line[1]) * 1024 if line else None


def first_gpu() -> Gpu | None:
    """Describe the first GPU. This asks the driver, and so needs no cuda-python or nvidia-smi."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, version, multiprocessors = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    if (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(multiprocessors), _MULTIPROCESSOR_COUNT, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    cuda = f"{version.value // 1000}.{version.value % 1000 // 10}"
    return Gpu(name.value.decode(), cuda, multiprocessors.value)


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""
