#!/bin/sh
# An on-switch command for Triton. NOT YET RUN with Triton or on a Jetson.
#
#     on_switch = ["/etc/slimcast/triton.sh", "/var/lib/slimcast/triton"]
#     runtime = "tensorrt"
#
# Start Triton with `--model-repository=THAT_FOLDER --model-control-mode=explicit --load-model='*'`,
# and with the TensorRT version that built the engine. If a load fails, Triton keeps the old model,
# and this command fails and is run again. For a bundle, add the part's name.
set -eu
[ -n "$SLIMCAST_RELEASE" ] || exit 0

engine=$("${SLIMCAST_DEVICE:-/opt/slimcast/bin/slimcast-device}" path "$SLIMCAST_NAME${2:+/$2}" --engine)
model=$SLIMCAST_NAME${2:+-$2}
mkdir -p "$1/$model/1"
cp "$engine" "$1/$model/.model.plan"
mv "$1/$model/.model.plan" "$1/$model/1/model.plan"
curl --fail --silent --show-error --noproxy '*' -X POST \
    "${TRITON_URL:-http://127.0.0.1:8000}/v2/repository/models/$model/load"
