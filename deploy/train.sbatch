#!/usr/bin/env bash
# Runs a store and a rank on each node: sbatch --nodes 4 train.sbatch DATASET [bpb-train options]
# The dataset and the working directory must be on a shared file system. BPB_DATA is a directory
# on each node's local disk.
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail
dataset=$1 cluster=cluster-$SLURM_JOB_ID
shift
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
rm -rf "$cluster"
bpb cluster init "$cluster" --dataset "$dataset" --stores "$(IFS=,; echo "${hosts[*]/%/:7700}")"

export WORLD_SIZE=${#hosts[@]} MASTER_ADDR=${hosts[0]} MASTER_PORT=29500
srun --kill-on-bad-exit bash -c '
  cluster=$1 log=$1/store-$SLURM_PROCID.log
  shift
  # The default --dram would leave too little memory for the trainer.
  half_memory=$(awk "/MemAvailable/ { print int(\$2 / 2) }" /proc/meminfo)KiB
  bpb-store "$cluster/cluster.toml" --id "$SLURM_PROCID" --data "${BPB_DATA:-/tmp/bpb}" \
    --dram "${BPB_DRAM:-$half_memory}" &>"$log" &
  trap "kill $!; wait" EXIT
  # Copying a large graph takes longer than the timeout for a trainer to connect to a store.
  for id in $(seq 0 $((WORLD_SIZE - 1))); do
    until grep -qs " ready " "$cluster/store-$id.log"; do
      kill -0 $! || { cat "$log"; exit 1; }
      sleep 1
    done
  done
  RANK=$SLURM_PROCID bpb-train "$cluster" "$@"' store "$cluster" "$@"
