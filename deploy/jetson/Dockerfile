# On the Jetson, from the repository's root:
#
#   docker build -f deploy/jetson/Dockerfile -t slimcast .
#   docker run --rm --runtime nvidia slimcast doctor
#
# The default tag is for JetPack 6.1 and 6.2, whatever their Jetson Linux: users find none later.
# Add `--build-arg TAG=r36.3.0` for JetPack 6.0, or `TAG=r35.4.1` for 5.1. JetPack 7 has no such
# image, so run install.sh on the host there.
ARG TAG=r36.4.0
FROM nvcr.io/nvidia/l4t-jetpack:${TAG}
ARG TAG
# A URL of NVIDIA's onnxruntime-gpu wheel, to have its providers too.
ARG ONNX_RUNTIME_WHEEL=

WORKDIR /usr/src/slimcast
COPY pyproject.toml README.md LICENSE ./
COPY codec codec
COPY client client
COPY server server
COPY deploy/jetson deploy/jetson
COPY tests/golden tests/golden
RUN L4T=$(echo "${TAG#r}" | cut -d. -f1,2) IMAGE_BUILD=1 PIP_NO_CACHE_DIR=1 \
        deploy/jetson/install.sh ${ONNX_RUNTIME_WHEEL} \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/slimcast/bin:$PATH SLIMCAST_DIR=/var/lib/slimcast
VOLUME /var/lib/slimcast
ENTRYPOINT ["slimcast-device"]
CMD ["--help"]
