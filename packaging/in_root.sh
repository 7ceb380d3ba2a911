#!/usr/bin/env bash
# Runs a command as the plain user of a tree that check.sh has made, in that user's home and virtualenv.
# Usage, as root: in_root.sh [--online] FOLDER COMMAND... Without --online, the only network is loopback.
set -euo pipefail

network=(--net)
if [[ $1 == --online ]]; then
  network=()
  shift
fi
tree=$(realpath "$1")

# All its processes and mounts end with it.
# shellcheck disable=SC2016
exec unshare --mount --pid --fork --kill-child "${network[@]}" bash -ec '
  (($1 == 0)) || ip link set lo up
  mount --bind "$0" "$0"; mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"; mount --rbind /sys "$0/sys"
  chroot --userspec=tester:tester "$0" env -i -C /home/tester HOME=/home/tester LANG=C.UTF-8 \
    PATH=/home/tester/venv/bin:/usr/bin "${@:2}" || exit' "$tree" "${#network[@]}" "${@:2}"
