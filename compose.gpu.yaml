# docker compose -f compose.yaml -f compose.gpu.yaml up --build --scale worker=N
# Each worker takes GPUs of its own. The host needs NVIDIA's driver and Container Toolkit.

services:
  worker:
    build:
      target: gpu-worker
      args:
        PADDLE_INDEX:
    volumes: ["gpu-claims:/claims"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  gpu-claims:
