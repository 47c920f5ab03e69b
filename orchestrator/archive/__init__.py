"""The archive: every ended rollout, in one SQLite file that the leading coordinator writes and the APIs read."""
