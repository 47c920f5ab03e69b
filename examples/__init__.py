"""Trainers that take their rollouts from Regatta."""
