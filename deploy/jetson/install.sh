#!/usr/bin/env bash
# Install Slimcast's client, with native TensorRT, on JetPack 5.1, 6 or 7.
#
#   sudo deploy/jetson/install.sh [ONNX_RUNTIME_WHEEL]
#
# The argument is a path or URL of NVIDIA's onnxruntime-gpu wheel for this JetPack. Without it,
# the CPU package is installed, as the reference for accept.py.
#
# PREFIX is the virtual environment to make. L4T, such as 36.4, overrides what is detected.
# SYSTEM_PYTHON is the Python that has JetPack's tensorrt. IMAGE_BUILD=1 says that this is
# `docker build`, where TensorRT cannot be imported because the host's libraries are not mounted.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
prefix=${PREFIX:-/opt/slimcast}
python=${SYSTEM_PYTHON:-/usr/bin/python3}
l4t=${L4T:-$(sed -nE '1s/^# R([0-9]+) .*REVISION: ([0-9]+).*/\1.\2/p' /etc/nv_tegra_release 2>/dev/null || true)}

case $l4t in
    35.*) pins=("numpy<2" "cuda-python==11.8.2") ;;             # JetPack 5.1
    36.[0-3]) pins=("numpy<2" "cuda-python==12.2.1") ;;         # JetPack 6.0
    36.*) pins=("numpy<2" "cuda-python==12.6.2.post1") ;;       # JetPack 6.1 and 6.2
    38.* | 39.*) pins=("cuda-python>=13,<14") ;;                # JetPack 7
    *)
        echo "This needs Jetson Linux 35 to 39 and found '${l4t:-none}'; set L4T if that is wrong." >&2
        exit 1
        ;;
esac

# The environment sees the system's old pyOpenSSL, which beside a new cryptography breaks boto3.
pins+=("pyOpenSSL>=24.3")

apt_install() {
    apt-get update
    apt-get install --yes --no-install-recommends "$@"
}

require_import() {
    local log
    log=$("$prefix/bin/python" -c "import $1" 2>&1) && return
    echo "$1 cannot be imported (${log##*$'\n'}); repair that, and run this again." >&2
    exit 1
}

needed=()
"$python" -c "import ensurepip" 2>/dev/null || needed+=(python3-venv)
"$python" -c "import importlib.util as u; exit(not u.find_spec('tensorrt'))" || needed+=(python3-libnvinfer)
if [ ${#needed[@]} -gt 0 ]; then
    apt_install "${needed[@]}"
fi

# TensorRT links against this library, which Jetson Linux 36.4 can come without. The version is
# that of the installed system, so that apt does not upgrade Jetson Linux to match the package.
# JetPack 7.2 has no such package, and its own TensorRT does not need one.
if [ -z "${IMAGE_BUILD:-}" ] && [[ $("$python" -c "import tensorrt" 2>&1) == *libnvdla_compiler* ]]; then
    if [[ $l4t != 36.* ]]; then
        echo "This TensorRT needs libnvdla_compiler.so, which is a package only on JetPack 6;" \
            "use JetPack's own TensorRT (python3-libnvinfer), outside any container." >&2
        exit 1
    fi
    apt_install "nvidia-l4t-dla-compiler=$(dpkg-query --show --showformat='${Version}' nvidia-l4t-core)"
fi

# JetPack's tensorrt is in the system's Python and nowhere on PyPI.
"$python" -m venv --system-site-packages "$prefix"
pip=("$prefix/bin/python" -m pip)
"${pip[@]}" install --upgrade pip

# The CPU and GPU packages share a folder, so only one may be there.
runtime=()
if [ $# -gt 0 ]; then
    "${pip[@]}" uninstall --yes onnxruntime onnxruntime-gpu
    runtime=("$1")
elif ! "${pip[@]}" show --quiet onnxruntime-gpu 2>/dev/null; then
    # From 1.21, the aarch64 builds abort when cores are offline, as in a low power mode.
    runtime=("onnxruntime<1.21")
fi
"${pip[@]}" install "$project" "${pins[@]}" "${runtime[@]}"

require_import boto3
[ -n "${IMAGE_BUILD:-}" ] || require_import tensorrt

echo "Installed. Check it with: $prefix/bin/python $project/deploy/jetson/accept.py"
