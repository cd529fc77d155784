# `docker compose -f compose.replicas.yaml up` runs two replicas behind HAProxy, which sends a
# conversation to the one that has its prefix cached.
name: xingserve

x-replica: &replica
  extends:
    file: compose.yaml
    service: xingserve
  environment:
    # Without these, each replica would size itself to all of the machine's memory and cores.
    LLAMA_ARG_CTX_SIZE: ${LLAMA_ARG_CTX_SIZE:-32768}
    LLAMA_ARG_THREADS: ${LLAMA_ARG_THREADS:-2}
    # Uncomment to let both replicas share one prompt cache on disk; see compose.yaml.
    #XINGSERVE_PROMPT_CACHE_DIR: /models/prompt-cache

services:
  first:
    <<: *replica
    ports: !reset []
  second:
    <<: *replica
    ports: !reset []
    # The first replica downloads the model for both.
    depends_on:
      first:
        condition: service_healthy
  router:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: router
    volumes:
      - ./haproxy.cfg:/etc/haproxy/haproxy.cfg:ro
    ports:
      - ${XINGSERVE_PUBLISH:-127.0.0.1:8080}:8080
    depends_on:
      second:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 310s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local

volumes:
  models:
