#!/bin/sh
# An on-switch command for DeepStream. NOT YET RUN with DeepStream or on a Jetson.
#
#     on_switch = ["/etc/slimcast/deepstream.sh", "/var/lib/slimcast/deepstream-update.txt"]
#     runtime = "tensorrt"
#
# deepstream-test5-app, started with `-o THAT_FILE`, watches it and swaps nvinfer's engine while it
# plays. In your own application, set nvinfer's `model-engine-file` property to the same path.
# The new model must have the old one's input size and classes, which `slimcast publish` checks, and
# nvinfer's batch size must be at most SLIMCAST_MAX_BATCH. For a bundle, add the part's name.
set -eu
[ -n "$SLIMCAST_RELEASE" ] || exit 0

engine=$("${SLIMCAST_DEVICE:-/opt/slimcast/bin/slimcast-device}" path "$SLIMCAST_NAME${2:+/$2}" --engine)
printf '[primary-gie]\nenable=1\nmodel-engine-file=%s\n' "$engine" > "$1"
