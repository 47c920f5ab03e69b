"""`regatta slurm`: a fleet and a trainer over the nodes of one Slurm job."""
