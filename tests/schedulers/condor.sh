#!/usr/bin/env bash
# Runs the example submit file under a real HTCondor: its tasks come one by one, and then the chief task is evicted.
# That is in a Debian 13 tree, since Debian 12 has no HTCondor. Poseidon is installed there by the Dockerfile's steps,
# with Open MPI 5. The pool has a network namespace of its own.
# Usage, as root and with debootstrap: condor.sh FOLDER. The folder keeps the tree for the next time.
set -euo pipefail

root=$(realpath "$(dirname "$0")/../..")
tree=$(realpath -m "$1")

# inside [OPTION OF UNSHARE...] <SCRIPT. All its processes and mounts end with it.
inside() {
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child "$@" bash -ec '
    mount --bind "$0" "$0"; mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"
    exec chroot "$0" env -i HOME=/root PATH=/usr/local/bin:/usr/bin:/usr/sbin bash -euc "$1"' "$tree" "$(cat)" </dev/null
}

if [[ ! -e $tree/usr/sbin/policy-rc.d ]]; then
  debootstrap --variant=minbase trixie "$tree"
  printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$tree/usr/sbin/policy-rc.d" # No package starts its service.
fi
cp /etc/hosts "$tree/etc/hosts"
echo "127.0.0.1 $(hostname)" >>"$tree/etc/hosts"
mkdir -p "$tree/poseidon"
find "$tree/poseidon" -mindepth 1 -maxdepth 1 ! -name build -exec rm -r {} +
git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C "$tree/poseidon" -x

inside <<'SCRIPT'
cd /poseidon
./dev build
cmake --install build --prefix /usr/local
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends dataset-fashion-mnist condor iproute2
id tester || useradd -m tester
SCRIPT

cat >"$tree/etc/condor/config.d/50-test" <<'CONFIG'
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
CONDOR_HOST = 127.0.0.1
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = False
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_WRITE = *@$(UID_DOMAIN)
ALLOW_DAEMON = condor@*, root@*
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
NUM_CPUS = 4
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
RUNBENCHMARKS = False
BASE_CGROUP =
CONFIG

inside --net <<'SCRIPT'
ip link set lo up
# Open MPI 5 starts no daemon on a machine that has only loopback.
ip link add eth0 up type veth peer name eth1
ip link set eth1 up
ip address add 10.77.0.10/24 dev eth0
rm -rf /home/tester/job /var/spool/condor/*
install -d -o condor /run/condor /run/lock/condor
condor_master
for _ in {1..60}; do condor_status 2>/dev/null | grep -q Unclaimed && break || sleep 1; done
su tester -c 'mkdir ~/job && cd ~/job && (umask 077; openssl rand -hex 16 >token) &&
  condor_submit -append hold=true -append "flags=--epochs 12" /poseidon/examples/condor/train.submit'
cd /home/tester/job
await() { timeout 300 sh -c 'until grep -qs "$0" poseidon_run.log; do sleep 1; done' "$1" || { tail task*; false; }; }
ask() { su tester -c "$1 -constraint 'ProcId == $2'"; }
ask condor_release 0
await '1 worker and'
ask condor_release 1
await 'resize 1: from 1 to 2'
ask condor_release 2
await 'resize 2: from 2 to 3'
ask condor_vacate_job 0
await 'leads the job from now on'
condor_wait -wait 600 train.log || true
grep -h 'resize\|leads\|left' poseidon_run.log
[[ $(grep -c 'Normal termination (return value 0)' train.log) == 3 ]]
[[ $(grep -c '] restart' poseidon_run.log) == 0 ]]
grep -E '"test_accuracy": 0\.(8[5-9]|9)' report.json
SCRIPT
echo 'The example has trained under HTCondor.'
