# shellcheck shell=bash
# Sourced by the batch files. Load your site's modules here.
set -euo pipefail
export PATH="$PWD/.venv/bin:$PATH"

# Slurm 22.05's srun doesn't inherit --cpus-per-task, and would give each rank one core.
cpus="${SLURM_CPUS_PER_TASK:-1}"

# The job's tasks. Slurm 23.02.0 to .4 can leave SLURM_NTASKS unset, so add up the like of 4(x3),2.
count_tasks() {
    local sum="${SLURM_TASKS_PER_NODE:-1}"
    if [ -n "${SLURM_NTASKS_PER_NODE:-}" ]; then sum="$SLURM_NTASKS_PER_NODE*$SLURM_JOB_NUM_NODES"; fi
    sum="${sum//,/+}" && sum="${sum//(x/*(}"
    echo "${SLURM_NTASKS:-$((sum))}"
}

# The best way for srun to start MPI that this site has. With none, TensorFlow's back end runs.
pmi_plugin() {
    local plugins name
    plugins="$(srun --mpi=list 2>&1 || true)"
    for name in pmix 'pmix_v[0-9]+' pmi2; do
        if name="$(grep -Eow "$name" <<<"$plugins")"; then
            sort <<<"$name" | tail -n 1
            return
        fi
    done
    echo none
}

# Sets `launcher` to a command that starts $1 ranks, with LAUNCHER or else $2: srun or mpirun.
# shellcheck disable=SC2034
choose_launcher() {
    if [ "${LAUNCHER:-$2}" = mpirun ]; then
        launcher=(tfpipe launch -np "$1" --)
    else
        local per_node=$((($(count_tasks) + SLURM_JOB_NUM_NODES - 1) / SLURM_JOB_NUM_NODES))
        launcher=(srun --mpi="$(pmi_plugin)" --kill-on-bad-exit --cpus-per-task="$cpus"
            --ntasks="$1" --nodes=$((($1 + per_node - 1) / per_node)))
    fi
}

# A preemption's SIGTERM goes to job steps, and mpirun is none. This step tells process $1 of it.
pass_on_preemption() {
    srun --overlap --quiet --mpi=none --gres=none --nodes=1 --nodelist="$SLURMD_NODENAME" \
        --ntasks=1 --ntasks-per-node=1 --cpus-per-task=1 --job-name=preemption \
        bash -c "trap 'kill -USR1 $1' TERM; while kill -0 $1; do sleep 1; done 2>/dev/null" </dev/null &
}

# Runs a command, passes the time limit's warning on to it, and requeues the job if it stopped.
run_and_requeue() {
    local warned="" status
    "$@" &  # in the background, since bash runs no trap while it waits for a foreground command
    local pid=$!
    if [ "$1" != srun ]; then pass_on_preemption "$pid"; fi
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
