#!/bin/bash
# Runs any of the scripts on a SLURM cluster, and requeues it at each time limit until it has finished.
#
#     sbatch examples/slurm.sh scripts/train_cifar.py --output-dir runs/cifar
#
# Options of sbatch's own, such as --nodes=1, go before this file's name. There is one task for each GPU.
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8
#SBATCH --time=04:00:00 --signal=B:USR1@120
#SBATCH --requeue --open-mode=append

# SLURM does not requeue a job at its time limit. Two minutes before that, it signals this shell, which has the tasks
# save and stop. A job that is cancelled, or that fails, gets no such signal and ends for good.
signalled=
trap 'signalled=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # which srun of SLURM 22.05 and 23.02 does not inherit
srun --kill-on-bad-exit=1 "${PYTHON:-.venv/bin/python}" "$@" &
tasks=$!
wait $tasks
status=$?
if [ -n "$signalled" ]; then
  wait $tasks # the signal cut the first wait short
  status=$?
fi

if [ -n "$signalled" ] && [ $status -gt 128 ]; then # and so neither finished nor failed
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
