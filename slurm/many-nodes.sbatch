#!/usr/bin/env bash
# From the checkout: sbatch slurm/many-nodes.sbatch --data DATA --out RUN --global-batch-size 512
# Add --stage DIR to copy the shards to each node's own disk while it trains.
#SBATCH --job-name=tfpipe-train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the limit: warn this script (B:), which saves and requeues.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

source slurm/common.sh || exit
choose_launcher "$(count_tasks)" srun
run_and_requeue "${launcher[@]}" python scripts/train.py "$@"
