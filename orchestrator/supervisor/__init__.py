"""`regatta up`, `regatta join` and `regatta slurm`, which run the roles as child processes."""
