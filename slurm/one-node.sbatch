#!/usr/bin/env bash
# From the checkout: sbatch slurm/one-node.sbatch --data DATA --out RUN --global-batch-size 128
# One task for each GPU. Options before the file's name override these lines.
#SBATCH --job-name=tfpipe-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit: warn this script (B:), which saves and requeues.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

source slurm/common.sh || exit
choose_launcher "$(count_tasks)" mpirun
run_and_requeue "${launcher[@]}" python scripts/train.py "$@"
