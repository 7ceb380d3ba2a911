#!/usr/bin/env bash
# Installs the wheel in dist/ and PyTorch in a Debian that has only Python, as a user who is not root, and trains there.
# Usage, as root and with debootstrap: check.sh RELEASE FOLDER. The folder keeps the tree for the next time.
set -euo pipefail

if (($# != 2 || EUID != 0)); then
  echo "Usage, as root: $0 RELEASE FOLDER, as in: $0 bookworm /var/tmp/wheel-tree" >&2
  exit 2
fi
here=$(realpath "$(dirname "$0")")
tree=$(realpath -m "$2")
home=$tree/home/tester

if [[ ! -d $home ]]; then
  debootstrap --variant=minbase --include=python3,python3-venv "$1" "$tree"
  chroot "$tree" apt-get -q update
  chroot "$tree" useradd --create-home --user-group tester
fi
# The tree resolves and trusts what this machine does.
cp /etc/hosts /etc/resolv.conf "$tree/etc/"
echo "127.0.0.1 $(hostname)" >>"$tree/etc/hosts"
cp /etc/ssl/certs/ca-certificates.crt "$tree/etc/ssl/certs/"
rm -rf "$home"/*.whl "$home/data"
install -m 644 "$here"/../dist/*.whl "$home"
install -D -m 644 "$here/../examples/fashion_mnist.py" "$home/examples/fashion_mnist.py"

"$here/in_root.sh" --online "$tree" bash -eux <<'SCRIPT'
[[ -e venv ]] || python3 -m venv venv
export PIP_CERT=/etc/ssl/certs/ca-certificates.crt PIP_NO_CACHE_DIR=1
pip uninstall --quiet --yes poseidon-train
pip install --quiet --no-compile ./*.whl torch

# The data comes as the error says.
remedy=$(python examples/fashion_mnist.py 2>&1 | grep -o 'apt-get download[^`]*')
[[ $(psd_worker 2>&1) == *"$remedy"* ]]
bash -c "$remedy"
SCRIPT

"$here/in_root.sh" "$tree" bash -eux -o pipefail <<'SCRIPT'
[[ $EUID != 0 && -z $(command -v ssh g++) && -z $(/sbin/ldconfig -p | grep -E 'libgomp|libmpi|libdnnl') ]]
data=data/usr/share/datasets/fashion-mnist

psd_run -n 2 -- python examples/fashion_mnist.py --data $data </dev/null | tee example.log
grep -E 'epoch 2: test accuracy (8[5-9]|9)' example.log

mpirun --oversubscribe -np 4 psd_worker --data $data --max_steps 200 --report report.json </dev/null
grep '"workers": 2' report.json
grep '"servers": 2' report.json
grep -E '"test_accuracy": 0\.[7-9]' report.json

# Outside the virtualenv, with another mpirun on the PATH, and with more ranks than cores.
mkdir -p other
ln -sf /usr/bin/false other/mpirun
PATH=$HOME/other:/usr/bin venv/bin/psd_run -n 2 --servers "$(nproc)" -- psd_worker --data $data --max_steps 5 </dev/null

# A plain user may start torch.distributed too.
psd_run -n 2 -- python -c "import torch.distributed as d, poseidon; d.init_process_group('gloo'); poseidon.init()" </dev/null

# Whichever comes first, PyTorch and Poseidon share one OpenMP and one C++ runtime.
for order in 'torch, poseidon' 'poseidon, torch'; do
  python -c "import $order; print(open('/proc/self/maps').read())" >maps
  for library in libgomp libstdc++; do [[ $(grep -o "/.*/$library.*" maps | sort -u | wc -l) == 1 ]]; done
done
SCRIPT
echo "The wheel works in $1."
