#!/bin/sh
# An on-switch command for Triton. NOT YET RUN with Triton or on a Jetson.
#
#     triton.sh MODEL_REPOSITORY [PART]
#
# docs/reference/other-programs.md has the set-up.
set -eu
model=$SLIMCAST_NAME${2:+-$2}
folder=$1/$model
served=$folder/1/model.plan
previous=$folder/.previous.plan
url=${TRITON_URL:-http://127.0.0.1:8000}

fail() {
    echo "$1" >&2
    exit 1
}

# Prints Triton's reply and then the HTTP status, which is 000 if there was no reply.
ask() {
    curl --silent --show-error --noproxy '*' --write-out ' %{http_code}' -X POST \
        "$url/v2/repository/models/$model/$1" || true
}

# Triton answers a load with success, and does nothing, unless the latest modification or change
# time in the model's folder has increased. The clock may have gone back, so it is not relied on.
serve() {
    touch --date="@$((latest += 1))" "$1"
    sync "$1"
    mv "$1" "$served"
}

remove() {
    rm -rf "$folder/1" "$previous"
    rmdir "$folder" 2>/dev/null || true # it may hold the user's config.pbtxt
}

if [ -z "$SLIMCAST_RELEASE" ]; then
    remove
    reply=$(ask unload)
    [ "${reply##* }" = 200 ] || fail "Triton at $url has not unloaded $model:$reply"
    exit 0
fi

engine=$("${SLIMCAST_DEVICE:-/opt/slimcast/bin/slimcast-device}" path "$SLIMCAST_NAME${2:+/$2}" --engine)
mkdir -p "$folder/1"
latest=$(find -L "$folder" -printf '%Ts\n%Cs\n' | sort -n | tail -n 1)
cp "$engine" "$folder/.model.plan"
[ -e "$previous" ] || [ ! -e "$served" ] || ln "$served" "$previous"
serve "$folder/.model.plan"

reply=$(ask load)
case ${reply##* } in
    200)
        rm -f "$previous" ;;
    000)
        rm -f "$previous"
        fail "Triton does not answer at $url. It will load the new engine when it starts." ;;
    *)
        # A restart must not meet the refused engine.
        if [ -e "$previous" ]; then serve "$previous"; else remove; fi
        fail "Triton refused the engine, and keeps the one that it had: $reply" ;;
esac
