#!/bin/bash

# Parameters
#SBATCH --account=ml
#SBATCH --constraint='ib&h100'
#SBATCH --cpus-per-task=66
#SBATCH --exclusive
#SBATCH --export=ALL
#SBATCH --gpus-per-node=h100:8
#SBATCH --job-name='Ann'"'"'s $(sweep)'
#SBATCH --mail-type=END
#SBATCH --mem=512G
#SBATCH --no-requeue
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/shared/run/logs/slurm.log
#SBATCH --partition=gpu
#SBATCH --qos=high
#SBATCH --reservation=friday
#SBATCH --signal=URG@120
#SBATCH --time=185

# setup
set -e
module load cuda/13
set +e

# command
export SUBMITIT_EXECUTOR=slurm
srun --nodes=2 --ntasks=2 --ntasks-per-node=1 --cpus-per-task=66 --mpi=none --cpu-bind=none --kill-on-bad-exit=1 --export=ALL --unbuffered PYTHON -u -c 'import sys; sys.path[:] = filter(None, sys.path); from submitit.core.submission import process_job; process_job(sys.argv[-1])' /shared/run/.job/only
