# `docker compose up` serves on http://localhost:8080, from the CPU.
#
# Settings come from ../config/xingserve.toml. Variables override it. Any of the server's variables can
# go in a file .env in this folder, and those listed under `environment` can also come from the shell.
name: xingserve

services:
  xingserve:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: cpu
    ports:
      # Set LLAMA_API_KEY before you set XINGSERVE_PUBLISH=0.0.0.0:8080.
      - ${XINGSERVE_PUBLISH:-127.0.0.1:8080}:8080
    volumes:
      # Downloads are kept here. XINGSERVE_MODELS may name a folder of yours in its place.
      - ${XINGSERVE_MODELS:-models}:/models
      - ../config:/etc/xingserve:ro
    env_file:
      - path: .env
        required: false
    environment:
      XINGSERVE_CONFIG: /etc/xingserve/xingserve.toml
      LLAMA_ARG_PORT: "8080"
      LLAMA_ARG_MODEL:
      LLAMA_ARG_HF_REPO:
      LLAMA_ARG_CTX_SIZE:
      LLAMA_API_KEY:
      LLAMA_ARG_API_KEY:
      LLAMA_ARG_API_KEY_FILE:
      VLLM_API_KEY:
      HF_TOKEN:
      # Uncomment to keep cached prompts across restarts. The files reveal what users wrote. The root
      # file system is read-only, so the folder must lie in a volume that user 1000 can write to.
      #XINGSERVE_PROMPT_CACHE_DIR: /models/prompt-cache
      #XINGSERVE_PROMPT_CACHE_SIZE: 20GB
    restart: unless-stopped
    # A little more than --shutdown-timeout.
    stop_grace_period: 310s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local

volumes:
  models:
