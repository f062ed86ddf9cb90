#!/usr/bin/env bash
# From the checkout: sbatch slurm/infer-array.sbatch --input IN --model M --patch Z Y X --out OUT.zarr
# Each task of the array does its share of the chunks. Submit it again to do those that are missing.
#SBATCH --job-name=tfpipe-infer
#SBATCH --array=0-15
#SBATCH --ntasks=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue

source slurm/common.sh || exit
count=$((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1))
if [ "$count" != "$SLURM_ARRAY_TASK_COUNT" ]; then
    echo "Use an --array without gaps, such as 0-15." >&2
    exit 2
fi
tfpipe infer run --share "$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))/$count" "$@"
