#!/bin/sh
# An on-switch command for deepstream-test5-app. NOT YET RUN with DeepStream or on a Jetson.
#
#     deepstream.sh OVERRIDE_FILE [PART]
#
# docs/reference/other-programs.md has the set-up.
set -eu
override=$(realpath -m "$1")
served=$override.engine
previous=$override.previous
log=${DEEPSTREAM_LOG:-/var/log/deepstream-test5.log}
patience=${DEEPSTREAM_WAIT:-120}

fail() {
    echo "$1" >&2
    exit 1
}

if [ -z "$SLIMCAST_RELEASE" ]; then
    rm -f "$served" "$previous"
    echo "$SLIMCAST_NAME has no release. test5 cannot unload a model, so stop it if it runs." >&2
    exit 0
fi

# A copy under a fixed name, which test5's main configuration names too, so a restart keeps it.
engine=$("${SLIMCAST_DEVICE:-/opt/slimcast/bin/slimcast-device}" path "$SLIMCAST_NAME${2:+/$2}" --engine)
mkdir -p "$(dirname "$override")"
cp "$engine" "$served.new"
sync "$served.new"
[ -e "$previous" ] || [ ! -e "$served" ] || ln "$served" "$previous"
mv "$served.new" "$served"

# test5 acts when the file is closed after a write, and not when another is renamed over it.
# Its parser refuses a group with no config-file, but an update never opens that file.
seen=$(stat --format=%s "$log" 2>/dev/null || echo 0)
printf '[primary-gie]\nenable=1\nmodel-engine-file=%s\nconfig-file=/dev/null\n' "$served" > "$override"

# What test5 prints is its only answer.
tenths=0
while [ -r "$log" ] && [ $((tenths += 1)) -le $((patience * 10)) ]; do
    case $(tail --bytes=+$((seen + 1)) "$log" | grep --text -F "Updated model : $served,") in
        *"result: failed"*)
            if [ -e "$previous" ]; then mv "$previous" "$served"; else rm "$served"; fi
            fail "test5 refused the engine, and keeps the one that it had; see $log." ;;
        *"result: ok"*)
            rm -f "$previous"
            exit 0 ;;
    esac
    sleep 0.1
done
rm -f "$previous"
fail "test5 has not confirmed the engine; start it with -o $override and its output appended to $log."
