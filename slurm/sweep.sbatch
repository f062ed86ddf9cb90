#!/usr/bin/env bash
# From the checkout: sbatch slurm/sweep.sbatch OUT --data DATA --batch-size 32
# Trains two epochs on 1, 2, 4 ... ranks, and writes OUT/scaling.md and OUT/scaling.png.
#SBATCH --job-name=tfpipe-sweep
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

source slurm/common.sh || exit
out="${1:?Give the folder for the results first.}"
shift

runs=()
for ((ranks = 1; ranks <= $(count_tasks); ranks *= 2)); do
    runs+=("$out/ranks-$ranks")
    [ -e "$out/ranks-$ranks/metrics.json" ] && continue  # done before a requeue
    choose_launcher "$ranks" srun
    run_and_requeue "${launcher[@]}" python scripts/train.py \
        --epochs 2 --weights none --out "$out/ranks-$ranks" "$@"
done
tfpipe scaling "${runs[@]}" --out "$out/scaling.png" | tee "$out/scaling.md"
