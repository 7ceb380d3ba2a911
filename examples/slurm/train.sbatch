#!/bin/bash
# sbatch examples/slurm/train.sbatch [psd_worker's flags]
#SBATCH --job-name=poseidon
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=60
# Ninety seconds before the time limit, psd_run alone gets a signal, and the job saves. Submit it again to resume.
#SBATCH --signal=B:USR1@90

# Half of psd_worker's tasks serve, unless POSEIDON_SERVERS or POSEIDON_ROLES says otherwise. With a command of your
# own, every task works. Without exec, the shell would get the signal.
exec psd_run -o logs -- psd_worker --checkpoint_dir checkpoints "$@"
