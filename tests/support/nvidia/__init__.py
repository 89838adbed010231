"""Stand-ins for TensorRT, CUDA and ONNX Runtime's GPU build. They compute on the CPU.

`pretend_gpu` installs them in this process, and through `startup/sitecustomize.py` in its children.
"""

import ctypes
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

VARIABLE = "NVIDIA_STAND_IN"  # not SLIMCAST_..., which a child pytest would clear
_HERE = Path(__file__).parent
_OOM_SCORE = "/proc/self/oom_score_adj"
_LOADED_AFRESH = (
    "slimcast_client.runtimes.native",
    "tests.support.nvidia.cudart",
    "tests.support.nvidia.tensorrt",
)
_KEPT = "slimcast_client.runtimes.native.trial"  # it binds to no TensorRT, and the server holds it


class Machine:
    """The pretended machine's settings and its journal, in files that all its processes share."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[VARIABLE])

    @property
    def settings(self):
        return json.loads((self.folder / "settings.json").read_text())

    def set(self, **changes):
        path = self.folder / "settings.json"
        path.write_text(json.dumps({**(self.settings if path.exists() else {}), **changes}))

    def has(self, fault):
        return fault in self.settings["faults"]

    def record_build(self, **facts):
        facts.update(pid=os.getpid(), oom_score_adj=int(Path(_OOM_SCORE).read_text()))
        with (self.folder / "builds.jsonl").open("a") as journal:
            print(json.dumps(facts), file=journal)

    @property
    def builds(self):
        path = self.folder / "builds.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def pretend_gpu(monkeypatch, folder, *, tensorrt="10.3.0", providers=False, faults=()):
    """`tensorrt` is the native package's version, or None. `providers` is ONNX Runtime's GPU build.

    Call it again for the same folder to pretend an upgrade and a restart.
    """
    folder.mkdir(exist_ok=True)
    machine = Machine(folder)
    machine.set(tensorrt=tensorrt, providers=providers, faults=list(faults))
    machine.set(gpu="Orin", multiprocessors=16)
    monkeypatch.setenv(VARIABLE, str(folder))
    for path in (_HERE.parents[2], _HERE / "startup"):
        monkeypatch.setenv("PYTHONPATH", str(path), prepend=os.pathsep)
    forget()
    install(monkeypatch.setitem)
    return machine


def forget():
    for name in {name for name in sys.modules if name.startswith(_LOADED_AFRESH)} - {_KEPT}:
        del sys.modules[name]
    for name in ("cudart", "tensorrt"):
        globals().pop(name, None)


def install(setitem):
    settings = Machine().settings
    version = settings["tensorrt"]
    setitem(vars(ctypes), "CDLL", import_module(f"{__name__}.driver").load_library)
    setitem(sys.modules, "tensorrt", version and import_module(f"{__name__}.tensorrt"))
    if version:
        cudart = import_module(f"{__name__}.cudart")
        cuda, bindings = ModuleType("cuda"), ModuleType("cuda.bindings")
        if version.startswith("8."):
            cuda.cudart, bindings = cudart, None
        else:
            bindings.runtime = cudart
        setitem(sys.modules, "cuda", cuda)
        setitem(sys.modules, "cuda.bindings", bindings)
    if settings["providers"]:
        setitem(sys.modules, "onnxruntime", import_module(f"{__name__}.providers").gpu_build())
