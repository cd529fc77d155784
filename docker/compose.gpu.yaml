# `docker compose -f compose.gpu.yaml up` serves from an NVIDIA GPU. The host needs the NVIDIA
# Container Toolkit, and driver 580 or later.
name: xingserve

services:
  xingserve:
    extends:
      file: compose.yaml
      service: xingserve
    image: xingserve:cuda
    pull_policy: build
    build:
      target: cuda
    environment:
      # Without a usable GPU the server exits, and does not fall back to the CPU.
      LLAMA_ARG_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  models:
