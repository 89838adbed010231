"""Compare the stand-ins with NVIDIA's bindings in the folder given as the argument.

The client's tests pass with stand-ins that have no other public names and refuse other argument
types, so the client uses nothing that the real bindings lack.
"""

import ctypes
import enum
import inspect
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.nvidia import VARIABLE, Machine

# How the versions of pybind11 spell each type.
SPELLINGS = {
    "int": {"int", "SupportsInt"},
    "buffer": {"buffer", "Buffer"},
    "ILogger": {"ILogger", "capsule", "CapsuleType"},
}


def import_without_gpu(folder):
    """Preload empty libraries with the names and symbols that the bindings link against."""
    bindings = folder / "tensorrt_bindings" / "tensorrt.so"
    needed = re.findall(r"\[(libnv\S+)\]", output_of("readelf", "-d", bindings))
    undefined = re.findall(r" U (\w+)$", output_of("nm", "-D", bindings), re.MULTILINE)
    symbols = [name for name in undefined if not re.match(r"_?Py|dl", name)]
    source = "".join(f"void *{name}() {{ return 0; }}\n" for name in symbols)
    for name in needed:
        build = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run(build, input=source, text=True, check=True)
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
    sys.path.insert(0, str(folder))
    return import_module("tensorrt_bindings")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compare(stand_in, real, path):
    """Yield each public name's path, and what is wrong with it, if anything."""
    is_enum = isinstance(stand_in, enum.EnumMeta)
    for name, member in (stand_in.__members__ if is_enum else vars(stand_in)).items():
        if name == "annotations" or (name.startswith("_") and not is_checked_init(name, member)):
            continue
        where = f"{path}.{name}"
        if not hasattr(real, name):
            yield where, "does not exist"
        elif inspect.isclass(member):
            yield from compare(member, getattr(real, name), where)
        elif inspect.isfunction(member):
            declared = overloads(name, getattr(real, name))
            yield where, None if any(fits(member, each) for each in declared) else f"is {declared}"
        elif isinstance(member, enum.IntEnum) and member != int(getattr(real, name)):
            yield where, "has another value"
        else:
            yield where, None


def is_checked_init(name, member):
    return name == "__init__" and member.__annotations__


def overloads(name, function):
    """Each signature in the docstring, as a list of (name, type, whether it has a default)."""
    found = re.findall(rf"^(?:\d\. )?{name}\((.*?)\)(?: ->.*)?$", function.__doc__, re.MULTILINE)
    return [list(map(parameter, filter(None, text.split(", ")))) for text in found]


def parameter(text):
    declaration, _, default = text.partition(" = ")
    name, _, kind = declaration.partition(": ")
    return name.split()[-1], re.split(r"\.|::", kind.split(" | ")[0])[-1], bool(default)


def fits(function, declared):
    used = list(inspect.signature(function).parameters)
    if len(used) > len(declared) or not all(optional for *_, optional in declared[len(used) :]):
        return False
    kinds = [function.__annotations__.get(name) for name in used]
    return all(
        name == real_name and (kind is None or real_kind in SPELLINGS.get(kind, {kind}))
        for name, kind, (real_name, real_kind, _) in zip(used, kinds, declared)
    )


def exercise_the_client(trt):
    """Run what needs no GPU: the imports, the subclasses, their callbacks and the first calls."""
    from slimcast_client.runtimes import RuntimeUnavailableError
    from slimcast_client.runtimes.native import building, memory, session
    from slimcast_client.runtimes.native.bindings import LOGGER

    trt.init_libnvinfer_plugins(LOGGER, "")
    trt.ILogger.log(LOGGER, trt.ILogger.Severity.ERROR, "a reason")  # by way of C++
    assert "a reason" in str(LOGGER.failure(RuntimeUnavailableError, "failed", "go on"))
    assert building._network_flags() in (0, 1, 2)
    assert trt.DataType.HALF.name in session._DTYPES

    allocator = session._Allocator({})
    allocator.notify_shape("y", trt.Dims((2, 3)))
    assert allocator.shapes == {"y": (2, 3)}
    callbacks = dict(re.findall(r"def (\w+)\((self, .*)\):", trt.IOutputAllocator.__doc__))
    assert "notify_shape" in callbacks
    for name, arguments in callbacks.items():
        assert arguments == ", ".join(inspect.signature(vars(type(allocator))[name]).parameters)

    try:
        print("The GPU is", memory.describe_gpu())
    except RuntimeUnavailableError as error:
        print("As it should without a GPU, the client says:", error)


def main():
    trt = sys.modules["tensorrt"] = import_without_gpu(Path(sys.argv[1]))
    cudart = import_module("slimcast_client.runtimes.native.memory").cudart
    with TemporaryDirectory() as os.environ[VARIABLE]:
        Machine().set(tensorrt=trt.__version__)
        results = [
            *compare(import_module("tests.support.nvidia.tensorrt"), trt, "tensorrt"),
            *compare(import_module("tests.support.nvidia.cudart"), cudart, cudart.__name__),
        ]
    exercise_the_client(trt)
    problems = [f"{where} {problem}" for where, problem in results if problem]
    print(*problems, f"TensorRT {trt.__version__}: {len(results)} names checked", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
