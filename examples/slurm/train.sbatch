#!/bin/bash
# sbatch examples/slurm/train.sbatch [psd_worker's flags]
#SBATCH --job-name=poseidon
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --time=60

# At the time limit, or at scancel, the job saves. Submit it again to resume.
# Half of psd_worker's tasks serve, unless POSEIDON_SERVERS or POSEIDON_ROLES says otherwise. With a command of your
# own, every task works. Without exec, the job would end with this shell, which dies of SIGTERM at once.
exec psd_run -o logs -- psd_worker --checkpoint_dir checkpoints "$@"
