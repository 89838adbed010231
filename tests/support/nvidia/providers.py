"""ONNX Runtime's GPU build, with the habits that users have reported."""

from pathlib import Path
from types import ModuleType

import onnxruntime

from tests.support.nvidia import Machine, graphs

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))


def gpu_build():
    module = ModuleType("onnxruntime")
    module.__version__, module.SessionOptions = onnxruntime.__version__, onnxruntime.SessionOptions
    module.get_available_providers = lambda: [TENSORRT, CUDA, CPU]
    module.InferenceSession = InferenceSession
    return module


class EPFail(Exception):
    pass


class InferenceSession:
    def __init__(self, path, settings, providers, **ignored):
        """Like 1.19's, this takes `enable_fallback` and ignores it."""
        self._machine, self._enable_fallback = Machine(), True
        self._providers = [name for name, _ in providers]
        if self._machine.has("providers cannot start"):
            self._providers = [CPU]  # with no exception, only a line in the log
        if self._machine.has("cuDNN is missing") and self._providers != [CPU]:
            self._fall_back(RuntimeError("libcudnn.so.9: cannot open shared object file"))
        data, self._unbuilt = Path(path).read_bytes(), []
        if TENSORRT in self._providers and not self._machine.has("TensorRT takes no layer"):
            data = self._cached_engine(data, dict(providers)[TENSORRT])
        self._session = graphs.cpu_session(data)

    def _cached_engine(self, data, options):
        model = graphs.parse(data)
        self._require_profiles(model, options)
        engine = Path(options["trt_engine_cache_path"], f"{model.graph.name}.engine")  # no weights
        if not engine.exists():
            if not graphs.is_runtime_check(model):
                self._machine.record_build(runtime="ort-tensorrt", options=options)
            engine.write_bytes(data)
        return engine.read_bytes()

    def _require_profiles(self, model, options):
        """Every dynamic input of every partition needs a profile, or none of them may have one."""
        entries = options.get("trt_profile_min_shapes", "").split(",")
        profiled = {entry.partition(":")[0] for entry in entries if entry}
        missing = graphs.dynamic_partition_inputs(model) - profiled
        if profiled and missing:
            raise EPFail(
                "User needs to provide all the dynamic shape inputs with associated profiles. "
                f"Following input(s) has no associated shape profiles provided: {','.join(missing)}"
            )
        if missing:  # that partition's engine waits for `run` to show it a shape
            self._unbuilt.append(Path(options["trt_engine_cache_path"], "partition.engine"))

    def _fall_back(self, error):
        if not self._enable_fallback:
            raise error
        print(f"EP Error {error}: falling back to the CPU")
        self._providers = [CPU]

    def disable_fallback(self):
        self._enable_fallback = False

    def get_providers(self):
        return self._providers

    def get_outputs(self):
        return self._session.get_outputs()

    def run(self, names, feeds):
        if self._machine.has("GPU fails in run") and self._providers != [CPU]:
            self._fall_back(RuntimeError("CUDNN failure 8: CUDNN_STATUS_EXECUTION_FAILED"))
        for engine in self._unbuilt:
            engine.write_text(repr([array.shape for array in feeds.values()]))
        return self._session.run(names, feeds)
