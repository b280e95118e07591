#!/usr/bin/env bash
# sbatch examples/slurm.sh sft --model_name_or_path MODEL --dataset_name rows.jsonl --output_dir /shared/run --batch_size 128
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or a node that comes back cannot join again

# torchrun's restarts resume by themselves; --resume_from_checkpoint is for a job that Slurm requeues.
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m burnish "$@" --fsdp hybrid_shard --save_minutes 20 --resume_from_checkpoint true
