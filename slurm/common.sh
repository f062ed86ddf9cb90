# shellcheck shell=bash
# Sourced by the batch files. Load your site's modules here.
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH"

# Slurm 22.05's srun doesn't inherit --cpus-per-task, and would give each rank one core.
cpus="${SLURM_CPUS_PER_TASK:-1}"

# Sets `launcher` to a command that starts $1 ranks, with LAUNCHER or else $2: srun or mpirun.
# shellcheck disable=SC2034
choose_launcher() {
    if [ "${LAUNCHER:-$2}" = mpirun ]; then
        launcher=(tfpipe launch -np "$1" --)
    else
        local per_node=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))
        launcher=(srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$cpus" --ntasks="$1"
            --nodes=$((($1 + per_node - 1) / per_node)))
    fi
}

# Runs a command, passes the time limit's warning on to it, and requeues the job if it stopped.
run_and_requeue() {
    local warned="" status
    "$@" &  # in the background, since bash runs no trap while it waits for a foreground command
    local pid=$!
    trap 'warned=yes; kill -USR1 "$pid" || true' USR1
    while true; do
        wait "$pid" && status=0 || status=$?
        # The trap interrupts `wait`, which then gives 138.
        if [ "$status" != 138 ] || ! kill -0 "$pid" 2>/dev/null; then break; fi
    done
    if [ -n "$warned" ] && [ "$status" != 0 ]; then
        echo "Out of time (status $status): requeueing job $SLURM_JOB_ID."
        scontrol requeue "$SLURM_JOB_ID"
    fi
    return "$status"
}
