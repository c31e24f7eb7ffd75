#!/usr/bin/env bash
# Trains one job on a private cluster in the allocation. Near the time limit it saves a checkpoint
# and requeues itself, and the next run goes on from there. It also requeues if a daemon dies.
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --time 4:00:00 train.sbatch job.yaml --ranks 16
#
#SBATCH --job-name=gradmesh
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# Without control groups, Slurm loses track of what outlives this script.
trap 'jobs -p | xargs -r kill 2>/dev/null || true; wait' EXIT

# All nodes must see this folder.
state=${GRADMESH_STATE:-$PWD/gradmesh-$SLURM_JOB_ID}
host=$SLURMD_NODENAME

# Each run makes new certificates, since the next run may start on another node.
rm -rf "$state/secrets"
gradmesh init "$state/secrets" --host "$host" --storage "$state/storage" --allow-root / >/dev/null
: >"$state/coordinator.log"
gradmesh-coordinator --config "$state/secrets/coordinator/coordinator.toml" \
  --listen 0.0.0.0:0 --metrics-listen off 2>>"$state/coordinator.log" &
coordinator=$!
until port=$(grep -oP 'listening on \S+:\K\d+' "$state/coordinator.log"); do
  kill -0 "$coordinator" 2>/dev/null || { cat "$state/coordinator.log" >&2 && exit 1; }
  sleep 0.1
done
unset GRADMESH_TOKEN GRADMESH_CA
export GRADMESH_COORDINATOR=$host:$port GRADMESH_CONFIG=$state/secrets/admin/client.toml

# The request id makes every run submit the same job. If the job file or the options have changed, a
# new job resumes from the previous job's checkpoint.
submit() {
  local earlier=
  [[ ! -e $state/resumed-job ]] || earlier=$(<"$state/resumed-job")
  gradmesh submit --request-id "slurm${earlier:+-after-$earlier}" ${earlier:+--resume "$earlier"} "$@"
}
if ! id=$(submit "$@" 2>"$state/submit.log"); then
  cat "$state/submit.log" >&2
  earlier=$(grep -oP 'the request id \S+ belongs to job \K\d+' "$state/submit.log") || exit 2
  echo "the job file or the options have changed, so a new job resumes from job $earlier" >&2
  gradmesh cancel "$earlier" >/dev/null 2>&1 || true # That job may have ended.
  echo "$earlier" >"$state/resumed-job"
  id=$(submit "$@")
fi
gradmesh resume "$id" >/dev/null 2>&1 || true # The job is paused only after a time limit.

# A node often resolves its own name to loopback. The worker here would then offer its ranks only to
# itself, so another node is asked for the address at which it finds this one.
interface=${GRADMESH_INTERFACE:-}
own_interface=$interface
if [[ -z $interface && $SLURM_JOB_NUM_NODES -gt 1 && $(getent ahostsv4 "$host") == 127.* ]]; then
  own_interface=$(srun --mpi=none --nodes 1 --ntasks 1 --exclude "$host" getent ahostsv4 "$host" |
    awk 'NR == 1 { print $1 }')
fi
# shellcheck disable=SC2016 # Each node expands these words for itself.
choose_interface='[[ $SLURMD_NODENAME == "$1" ]] && name=$2 || name=$3
exec "${@:4}" ${name:+--interface "$name"}'
srun --mpi=none --kill-on-bad-exit --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
  bash -c "$choose_interface" bash "$host" "$own_interface" "$interface" \
  gradmesh-worker --config "$state/secrets/worker/worker.toml" --metrics-listen off &
workers=$!
gradmesh wait "$id" &
follower=$!

is_time_up=false
trap 'is_time_up=true' USR1
status=0
wait -n "$follower" "$workers" "$coordinator" || status=$?
if $is_time_up; then
  # Pausing fails if the job has just ended, which the next run reports. The timeout keeps a slow
  # save from using up the time that is left to requeue.
  timeout "${GRADMESH_SAVE_SECONDS:-150}" gradmesh pause "$id" || true
elif ! kill -0 "$follower" 2>/dev/null; then
  ((status == 0)) || exit "$status"
  [[ ! -e $state/model ]] || mv --backup=numbered -T "$state/model" "$state/earlier-model"
  gradmesh download "$id" --out "$state/model"
  exit
fi
# Slurm also ends the daemons when it cancels or preempts the job. The script must not requeue then.
[[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]] || exit 1

shopt -s nullglob
checkpoints=(none "$state/storage/jobs/$id/checkpoints"/step-*[0-9])
newest=${checkpoints[-1]##*/}
echo "$newest" >>"$state/interruptions"
runs=$(grep --count --line-regexp --fixed-strings "$newest" "$state/interruptions")
if ((runs >= ${GRADMESH_TRIES:-3})); then
  echo "giving up: $runs runs were cut short at the same checkpoint ($newest)" >&2
  exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
