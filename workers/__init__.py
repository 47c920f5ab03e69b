"""Model replicas: a Celery consumer and the engine process that it feeds."""
