# `docker compose -f compose.retrieval.yaml up` serves a chat model, an embedding model and a reranker
# on one port. ../config/retrieval.toml names them.
name: xingserve

services:
  xingserve:
    extends:
      file: compose.yaml
      service: xingserve
    environment:
      XINGSERVE_CONFIG: /etc/xingserve/retrieval.toml

volumes:
  models:
