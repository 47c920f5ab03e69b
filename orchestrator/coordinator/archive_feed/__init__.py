"""Carries ended rollouts and their scores from Redis into the archive."""
