"""A worker's Celery consumer, which claims rollouts and restarts its engine process."""
