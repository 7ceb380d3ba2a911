#!/usr/bin/env bash
# Packs dist/gpu-kit: the wheel, the GPU tests and benchmarks, and all that they need on a machine without a network.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
cd "$here/.."
kit=$PWD/dist/gpu-kit
most_bytes=55000000

# download PYTHON_VERSION PACKAGE...
download() {
  python3 -m pip download --quiet --disable-pip-version-check --only-binary :all: --dest "$kit/wheels" \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --python-version "$@"
}

"$here/wheel.sh"
rm -rf "$kit"
mkdir -p "$kit"
"$here/wheel.sh" programs "$kit/programs" gpu_driver_tests mpi_gpu_tests bench_exchange
wheels=(dist/poseidon_train-*.whl)
download 3.12 "${wheels[-1]}" pip "$(grep '^pytest==' tests/requirements.txt)"
# Another Python will do if it has NumPy.
for version in 3.11 3.13 3.14; do download "$version" nanobind-backend; done
find bench tests/jobs -name '*.py' -exec cp --parents --target-directory "$kit" {} +
install "$here/gpu_kit.py" "$kit/run"

read -r size_bytes _ < <(du --summarize --bytes "$kit")
printf '%s has %d MB\n' "$kit" $((size_bytes / 1000000))
((size_bytes < most_bytes)) || { echo "gpu-kit: that is over the limit of $((most_bytes / 1000000)) MB" >&2 && exit 1; }
