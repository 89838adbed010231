"""The CUDA driver, libcuda.so.1, as ctypes shows it. Every call returns 0 for success."""

from ctypes import CDLL  # the real one, taken before any pretence

from tests.support.nvidia import Machine

_NO_DEVICE = 100
_ATTRIBUTES = {16: "multiprocessors"}


def load_library(name, *arguments, **options):
    """Stand in for `ctypes.CDLL`."""
    return Driver() if name == "libcuda.so.1" else CDLL(name, *arguments, **options)


class Driver:
    def cuInit(self, flags):
        return _NO_DEVICE if Machine().has("no GPU") else 0

    def cuDeviceGet(self, device, ordinal):
        device._obj.value = ordinal
        return 0

    def cuDeviceGetName(self, name, length, device):
        name.value = Machine().settings["gpu"].encode()
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = Machine().settings[_ATTRIBUTES[attribute]]
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = 12060
        return 0
