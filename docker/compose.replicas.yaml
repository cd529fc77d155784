# `docker compose -f compose.replicas.yaml up` runs two replicas behind vllm-router, which sends a
# conversation to the one that has its prefix cached.
name: xingserve

x-replica: &replica
  extends:
    file: compose.yaml
    service: xingserve
  environment:
    # Left alone, each would count on all of the machine's memory and cores.
    LLAMA_ARG_CTX_SIZE: ${LLAMA_ARG_CTX_SIZE:-32768}
    LLAMA_ARG_THREADS: ${LLAMA_ARG_THREADS:-2}

services:
  first:
    <<: *replica
    ports: !reset []
  second:
    <<: *replica
    ports: !reset []
    # The first downloads the model for both.
    depends_on:
      first:
        condition: service_healthy
  router:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: router
    command:
      - --policy=cache_aware
      - --worker-startup-check-interval=1
      - --health-check-interval-secs=5
      # Fewer than its five tries, which would otherwise all go to the dead replica with the cache.
      - --cb-failure-threshold=2
      - --cb-timeout-duration-secs=10
      - --worker-urls
      - http://first:8080
      - http://second:8080
    ports:
      - ${XINGSERVE_PUBLISH:-127.0.0.1:8080}:8080
    depends_on:
      second:
        condition: service_healthy
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local

volumes:
  models:
