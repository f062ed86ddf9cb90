#!/usr/bin/env bash
# From the checkout: sbatch slurm/convert.sbatch --images DIR --labels FILE --out DATA
# If it runs out of time, submit it again: finished shards are kept.
# With sbatch --ntasks=N, that many ranks divide the shards.
#SBATCH --job-name=tfpipe-convert
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00

source slurm/common.sh || exit
srun --mpi=none --kill-on-bad-exit --cpus-per-task="$cpus" tfpipe convert --workers "$cpus" "$@"
