"""deploy/jetson/install.sh, with stand-ins for the system's Python, pip, apt and dpkg."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy" / "jetson" / "install.sh"
NO_DLA = "ImportError: libnvdla_compiler.so: cannot open shared object file"
# One program under each name. It logs its calls, and fails to import what has a file in faults/.
PROGRAM = r"""#!/usr/bin/env bash
call="$(basename "$0") $*"
echo "$call" >> "$JETSON/calls"
case $call in
    dpkg-query*) printf 36.4.3-20250107 ;;
    apt-get*dla-compiler*) rm "$JETSON/faults/tensorrt" ;;
    *"-m venv"*) mkdir -p "$PREFIX/bin" && cp "$0" "$PREFIX/bin/python" ;;
    *"pip show"*) exit 1 ;;
    *"-c import "*) ! cat "$JETSON/faults/${2#import }" >&2 2>/dev/null ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    """Run the script, and return its result and the commands that it gave."""
    for folder in ("bin", "faults"):
        (tmp_path / folder).mkdir()
    for name in ("python3", "apt-get", "dpkg-query"):
        (tmp_path / "bin" / name).write_text(PROGRAM)
        (tmp_path / "bin" / name).chmod(0o755)

    def install(*arguments, faults=(), **variables):
        for module, message in dict(faults).items():
            (tmp_path / "faults" / module).write_text(message)
        environment = {
            "PATH": os.pathsep.join([str(tmp_path / "bin"), os.defpath]),
            "JETSON": str(tmp_path),
            "PREFIX": str(tmp_path / "prefix"),
            "SYSTEM_PYTHON": str(tmp_path / "bin" / "python3"),
            "L4T": "36.4",
            **variables,
        }
        result = subprocess.run(
            [SCRIPT, *arguments], env=environment, capture_output=True, text=True
        )
        return result, (tmp_path / "calls").read_text()

    return install


@pytest.mark.parametrize("l4t", ["35.4", "36.3", "36.4", "38.2"])
def test_the_pins_that_every_jetpack_needs(install, l4t):
    result, calls = install(L4T=l4t)
    assert result.returncode == 0
    assert {"onnxruntime<1.21", "pyOpenSSL>=24.3"} <= set(calls.split())
    assert "apt-get" not in calls


def test_nvidias_wheel_replaces_the_cpu_package(install):
    _, calls = install("gpu.whl")
    assert calls.index("uninstall --yes onnxruntime") < calls.index("gpu.whl")
    assert "onnxruntime<" not in calls


def test_the_missing_dla_compiler_is_installed_at_the_systems_version(install):
    result, calls = install(faults={"tensorrt": NO_DLA})
    assert result.returncode == 0
    assert "nvidia-l4t-dla-compiler=36.4.3-20250107" in calls


def test_jetpack_7_is_not_asked_for_a_package_that_it_lacks(install):
    result, calls = install(faults={"tensorrt": NO_DLA}, L4T="39.2")
    assert result.returncode == 1 and "JetPack's own TensorRT" in result.stderr
    assert "apt-get" not in calls


@pytest.mark.parametrize("module", ["tensorrt", "boto3"])
def test_an_installation_that_cannot_be_imported_is_a_failure(install, module):
    result, _ = install(faults={module: "Traceback\nAttributeError: the cause"})
    assert result.returncode == 1
    assert f"{module} cannot be imported (AttributeError: the cause)" in result.stderr
    assert "Installed" not in result.stdout


def test_an_image_is_built_without_the_hosts_libraries(install):
    result, calls = install(faults={"tensorrt": NO_DLA}, IMAGE_BUILD="1")
    assert result.returncode == 0
    assert "apt-get" not in calls
