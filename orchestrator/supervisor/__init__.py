"""`regatta up`: every role on one machine, as child processes."""
