#!/usr/bin/env bash
# Has a real API server check the Indexed Jobs. It runs in a network namespace of its own, and starts no pod.
# Usage, as root: kubernetes.sh FOLDER, which has etcd, kube-apiserver and kubectl.
set -euo pipefail
[[ -n ${IN_NAMESPACE:-} ]] || IN_NAMESPACE=1 exec unshare --net --pid --fork --kill-child "$0" "$@"

examples=$(realpath "$(dirname "$0")/../../examples/kubernetes")
PATH=$(realpath "$1"):$PATH
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
ip link set lo up

openssl genrsa -out "$work/accounts.key" 2048
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >"$work/tokens.csv"
etcd --data-dir "$work/etcd" &>"$work/log" &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
  --endpoint-reconciler-type none --cert-dir "$work/certs" --token-auth-file "$work/tokens.csv" \
  --authorization-mode RBAC --service-cluster-ip-range 10.77.1.0/24 --service-account-issuer https://localhost \
  --service-account-key-file "$work/accounts.key" --service-account-signing-key-file "$work/accounts.key" \
  &>>"$work/log" &

ask() {
  kubectl --server https://127.0.0.1:6443 --certificate-authority "$work/certs/apiserver.crt" --token "$token" \
    --cache-dir "$work/cache" "$@"
}
until ask get namespace default &>/dev/null; do
  ((SECONDS < 120)) || { tail "$work/log" && exit 1; }
  sleep 1
done

ask apply --validate=strict -f "$examples/indexed-job.yaml" -f "$examples/gpu-job.yaml"
if sed 's/subdomain/subdomian/' "$examples/indexed-job.yaml" | ask apply --validate=strict -f - &>/dev/null; then
  echo 'The server takes a misspelt field, so it has checked nothing' >&2
  exit 1
fi
