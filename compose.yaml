# docker compose up                             the whole fleet; --scale worker=N for more replicas
# docker compose exec api regatta connection    the settings that a trainer needs
# docs/how-to/deploy.md has the variables that this file reads.

x-build: &build
  context: .
  args:
    PYTHON_IMAGE:
    REDIS_IMAGE:

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "3"}

# Redis makes the secrets before it answers.
x-role: &role
  <<: *service
  depends_on:
    redis: {condition: service_healthy}

x-environment: &environment
  REGATTA_SECRETS_DIR: /secrets
  REGATTA_API_KEY:
  REGATTA_LOG_LEVEL:

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 30m  # The first start downloads the model.

services:
  redis:
    <<: *service
    build: {<<: *build, target: redis}
    ports: ["${REGATTA_PUBLISH_ON:-127.0.0.1}:${REGATTA_REDIS_PORT:-6380}:6379"]
    environment:
      REGATTA_REDIS_MEMORY:
    volumes: ["redis:/data", "secrets:/secrets"]
    healthcheck:
      test: REDISCLI_AUTH=$$(cat /secrets/redis_password) redis-cli ping | grep -q PONG
      interval: 2s
      timeout: 5s
      retries: 5
      start_period: 5m

  coordinator:
    <<: *role
    build: {<<: *build, target: server}
    command: [coordinator]
    environment:
      <<: *environment
      REGATTA_WEIGHTS_DIR: /weights
      REGATTA_MODEL:
      REGATTA_REVISION:
      REGATTA_SERVED_MODEL_NAME:
      REGATTA_CHAT_TEMPLATE:
      REGATTA_LOGPROBS_MODE:
      REGATTA_KEEP_VERSIONS:
      REGATTA_MAX_QUEUED:
      REGATTA_MAX_QUEUED_BYTES:
      REGATTA_RESULT_TTL:
      REGATTA_EPISODE_TTL:
      REGATTA_MAX_EPISODES:
      REGATTA_MAX_EPISODE_BYTES:
      REGATTA_ROLLOUT_TIMEOUT:
      REGATTA_ARCHIVE_BYTES:
      REGATTA_LEASE:
      HF_TOKEN:
    volumes:
      - secrets:/secrets:ro
      - versions:/data
      - models:/cache
      - ${REGATTA_HOST_WEIGHTS:-weights}:/weights:ro
    healthcheck: {<<: *health, test: [CMD, python, -m, orchestrator.probe, coordinator]}

  api:
    <<: *role
    build: {<<: *build, target: "${REGATTA_API_TARGET:-server}"}
    command: [api]
    environment:
      <<: *environment
      REGATTA_HOST: 0.0.0.0
      REGATTA_ALLOW_OPEN:
      REGATTA_PUBLISHED_REDIS: ${REGATTA_PUBLISH_ON:-127.0.0.1}:${REGATTA_REDIS_PORT:-6380}
      REGATTA_PUBLISHED_API: http://${REGATTA_PUBLISH_ON:-127.0.0.1}:${REGATTA_PORT:-8000}
      REGATTA_MAX_BODY_BYTES:
      REGATTA_MAX_IN_FLIGHT_BYTES:
      REGATTA_MAX_PROMPTS:
      REGATTA_COLLECTIVE_PYTHON:
      REGATTA_COLLECTIVE_HOSTS:
      REGATTA_COLLECTIVE_TIMEOUT:
      REGATTA_PACKED_LAYOUT:
      REGATTA_ENABLE_RETURN_ROUTED_EXPERTS:
    ports: ["${REGATTA_PUBLISH_ON:-127.0.0.1}:${REGATTA_PORT:-8000}:8000"]
    volumes: ["secrets:/secrets:ro", "versions:/data"]
    healthcheck: {<<: *health, test: [CMD, python, -m, orchestrator.probe, "http://127.0.0.1:8000/health"]}

  # It fetches each version through the API, exactly as a worker on another host does.
  worker:
    platform: linux/amd64  # Paddle has no wheel for Linux on ARM.
    <<: *role
    build: {<<: *build, target: worker}
    deploy:
      replicas: ${REGATTA_WORKERS:-1}
    shm_size: 8gb  # Ranks exchange through shared memory. Only what they use is taken.
    environment:
      <<: *environment
      REGATTA_API_URL: http://api:8000
      REGATTA_DEVICE:
      REGATTA_KERNELS:
      REGATTA_NO_KERNEL_CHECK:
      REGATTA_DTYPE:
      REGATTA_COMPUTE:
      REGATTA_TENSOR_PARALLEL_SIZE:
      REGATTA_THREADS:
      REGATTA_CPU_SHARE:
      REGATTA_MEMORY_SHARE:
      REGATTA_DEVICE_WORKERS:
      REGATTA_MAX_NUM_SEQS:
      REGATTA_MAX_MODEL_LEN:
      REGATTA_MAX_NUM_BATCHED_TOKENS:
      REGATTA_SPECULATION:
      REGATTA_BLOCK_SIZE:
      REGATTA_NUM_KV_BLOCKS:
      REGATTA_WEIGHTS_MEMORY:
      REGATTA_STEP_TIMEOUT:
      REGATTA_ENGINE:
    volumes: ["secrets:/secrets:ro", "kernels:/cache"]
    healthcheck: {<<: *health, test: [CMD, python, -m, orchestrator.probe, worker]}

  flower:
    <<: *role
    build: {<<: *build, target: server}
    command: [flower]
    environment:
      <<: *environment
      REGATTA_HOST: 0.0.0.0
      REGATTA_ALLOW_OPEN:
      REGATTA_FLOWER_MAX_TASKS:
    ports: ["${REGATTA_PUBLISH_ON:-127.0.0.1}:${REGATTA_FLOWER_PORT:-5555}:5555"]
    volumes: ["secrets:/secrets:ro"]
    healthcheck: {<<: *health, test: [CMD, python, -m, orchestrator.probe, "http://127.0.0.1:5555/healthcheck"]}

volumes:
  secrets:
  redis:
  versions:
  models:
  kernels:
  weights:
