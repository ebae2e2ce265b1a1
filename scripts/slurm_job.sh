#!/usr/bin/env bash
# An example job: one process on each of two hosts of eight GPUs.
#   sbatch scripts/slurm_job.sh qwen3-8b --data /shared/chats.jsonl --out /shared/run
# Submit it from the checkout. The checkout, the data and --out must be on a shared file system.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
# Five minutes before the limit, SIGTERM makes the run save. Submitting again resumes it.
#SBATCH --signal=TERM@300
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=29500
srun --kill-on-bad-exit=1 .venv/bin/python -m dflash_jax.train \
  --target-gpus 0,1,2,3,4 --drafter-gpus 5,6,7 "$@"
