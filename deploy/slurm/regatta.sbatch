#!/usr/bin/env bash
# sbatch [SLURM'S OPTIONS] regatta.sbatch [REGATTA'S FLAGS --] [TRAINER...]
#
# Runs a fleet over the job's nodes and the trainer beside it, and exits with the trainer's status. `regatta` must be on
# the PATH, at a place that every node sees. docs/how-to/slurm.md has the rest.
#
#SBATCH --job-name=regatta
#SBATCH --ntasks-per-node=1
# The job outlives the loss of any node but its first, and goes on from its data folder if it is requeued.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# Without flags, every word is the trainer's.
[[ ${1:-} == -* ]] || set -- -- "$@"

# exec leaves no shell between Slurm's signals and the supervisor.
exec regatta slurm "$@"
