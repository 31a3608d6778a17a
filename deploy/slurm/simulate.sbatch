#!/usr/bin/env bash
#SBATCH --job-name=fedloom
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#
# Runs one simulation on a Ray cluster that spans the allocation:
#
#   source .venv/bin/activate
#   sbatch [--nodes=N ...] deploy/slurm/simulate.sbatch RECIPE DIR [--set KEY=VALUE]...
#
# The virtual environment, the data, the model and DIR must be at one path on all nodes. Submit the
# same line again to continue a job that ran out of time.
set -euo pipefail

refuse() {
  echo "$1" >&2
  exit 2
}
(($# >= 2)) || refuse "Usage: sbatch simulate.sbatch RECIPE DIR [--set KEY=VALUE]..."
[[ -n ${SLURM_JOB_ID:-} ]] || refuse "Submit this script with sbatch."
command -v fedloom >/dev/null || refuse "Activate Fedloom's virtual environment before sbatch."
recipe=$1 out=$2
shift 2

PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} # the nodes get another home
export PYTHONUSERBASE RAY_USAGE_STATS_ENABLED=0
# With its statistics off, `ray start` still reports that they are off, unless it has no URL.
export RAY_USAGE_STATS_REPORT_URL=nowhere
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 # with 0, on any system, Ray refuses a second node
# Without a token, whoever reaches Ray's ports runs code as you. It travels in the environment,
# since other users can read command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# Runs on a node, as that node's job step.
ray_node() {
  scratch=$(mktemp -d /tmp/ray-XXXXXX) || exit # short: a socket's path holds about 100 bytes
  trap 'rm -rf "$scratch"' EXIT
  trap 'kill $!; wait' TERM
  # Ray asks the cloud metadata addresses who it runs on, unless its home holds this file.
  printf 'provider:\n  type: local\n' >"$scratch/ray_bootstrap_config.yaml"
  cd "$scratch" || exit # workers import from their folder first, so it must hold no code
  HOME=$scratch ray start --block --temp-dir="$scratch" "$@" >/dev/null &
  wait $!
}

# Ray would count the whole machine as its own, not just our part of it.
options=(--num-cpus="${SLURM_CPUS_PER_TASK:-1}" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
if ((${SLURM_MEM_PER_NODE:-0} > 0)); then
  store=$((SLURM_MEM_PER_NODE * 2 ** 20 / 10))
  options+=(--object-store-memory="$store" --memory=$((9 * store)))
fi
# Any free ports, since another job's Ray may share a node.
options+=(--min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)
port=$((20000 + 2 * (SLURM_JOB_ID % 5000)))

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT

address_of() {
  python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$1"
}

start_on() {
  local address
  address=$(address_of "$1")
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    --export=ALL bash -c "$(declare -f ray_node); ray_node \"\$@\"" ray_node \
    --node-ip-address="$address" "${options[@]}" "${@:2}" &
  steps+=($!)
}

# Waits for a command to succeed, but not past the end of a node's step, nor for ever.
wait_for() {
  timeout 600 "$@" &
  local waiting=$! step
  while kill -0 "$waiting" 2>/dev/null; do
    for step in "${steps[@]}"; do
      kill -0 "$step" 2>/dev/null || kill "$waiting" 2>/dev/null || true
    done
    sleep 0.5
  done
  wait "$waiting" && return
  echo "Ray did not start on every node." >&2
  exit 1
}

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(address_of "${nodes[0]}")
start_on "${nodes[0]}" --head --port="$port" --ray-client-server-port=$((port + 1)) \
  --include-dashboard=false
wait_for bash -c "until (: </dev/tcp/$head/$port) 2>/dev/null; do sleep 0.5; done"
for node in "${nodes[@]:1}"; do
  start_on "$node" --address="$head:$port"
done

# The pool is sized once, so every node has to be there first.
wait_for python -P -W ignore -c '
import sys, time, ray
ray.init(sys.argv[1], logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(0.5)
' "$head:$port" "${#nodes[@]}"

fedloom simulate "$recipe" --out "$out" --resume "$@" --set "simulation.ray_address=$head:$port"
