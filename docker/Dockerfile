# From the repository's root: docker build -f docker/Dockerfile --target cpu|cuda|router .

ARG RUST_IMAGE=docker.io/library/rust:1-slim-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2

FROM ${RUST_IMAGE} AS build-cpu
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,id=xingserve-cpu \
    cargo install --locked --path . --root /built

FROM ${MICROMAMBA_IMAGE} AS micromamba

# The binary needs only the driver, so nvcc comes from conda-forge and no CUDA image is used.
FROM ${RUST_IMAGE} AS nvcc
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY docker/nvcc.txt /
RUN micromamba create --yes --prefix /opt/cuda --channel conda-forge --file /nvcc.txt
ENV NVCC=/opt/cuda/bin/nvcc

FROM nvcc AS build-cuda
ARG XINGSERVE_CUDA_ARCHITECTURES=80,89,90,100,120
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    --mount=type=cache,target=/source/target,id=xingserve-cuda \
    cargo install --locked --path . --root /built --features cuda

FROM ${BASE_IMAGE} AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group xingserve \
    && install --directory --owner xingserve --group xingserve /models
EXPOSE 8080
# The first start may download a model.
HEALTHCHECK --interval=10s --start-period=1h \
    CMD curl --fail --silent --show-error --noproxy "*" "http://localhost:${LLAMA_ARG_PORT:-8080}/health"

FROM base AS router
RUN apt-get update \
    && apt-get install --yes --no-install-recommends haproxy \
    && rm -rf /var/lib/apt/lists/*
USER 1000:1000
# HAProxy lets running replies finish on this signal.
STOPSIGNAL SIGUSR1
ENTRYPOINT ["/usr/sbin/haproxy", "-W", "-db", "-f", "/etc/haproxy/haproxy.cfg"]

FROM base AS server
ENV LLAMA_ARG_HOST=0.0.0.0 HF_HOME=/models/huggingface
VOLUME /models
USER 1000:1000
ENTRYPOINT ["/usr/local/bin/xingserve"]

FROM server AS cuda
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /built/bin/xingserve /usr/local/bin/

FROM server AS cpu
COPY --from=build-cpu /built/bin/xingserve /usr/local/bin/
