"""A coordinator whose archiver never begins a pass by itself."""

from orchestrator.cli import main
from orchestrator.coordinator.archive_feed import archiver

archiver.PASS_INTERVAL = 3600
main()
