#!/usr/bin/env bash
# Builds the manylinux wheel, with compilers and libraries from conda-forge and PyPI.
#
#   wheel.sh                            The wheel, in dist/
#   wheel.sh programs OUT TARGET...     Tests or benchmarks in OUT, to be copied into an installed wheel's folder
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(dirname "$here")
build_dir=$(realpath -m "${POSEIDON_BUILD_DIR:-$root/build}")-manylinux
recipe=$(cat "$here/conda.txt" "$here/requirements.txt" | sha256sum)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/poseidon/wheel-tools-${recipe:0:8}

die() {
  printf 'wheel: %s\n' "$*" >&2
  exit 1
}

# Whoever comes second waits for the first.
install_tools() (
  mkdir -p "$(dirname "$tools")"
  exec 9>"$tools.lock"
  flock 9
  [[ ! -e $tools/complete ]] || return 0
  command -v micromamba >/dev/null || die "the wheel's compilers come from conda-forge; put micromamba on the PATH"
  printf '== Installing the compilers and the libraries in %s\n' "$tools" >&2
  local create=(micromamba create --yes --override-channels --channel conda-forge)
  rm -rf "$tools"
  "${create[@]}" --prefix "$tools" --file "$here/conda.txt"
  "$tools/bin/pip" install --quiet --root-user-action ignore --requirement "$here/requirements.txt"
  # GCC 7's is the newest libstdc++ that manylinux_2_28 promises. toolchain.cmake says what the script is for.
  "${create[@]}" --prefix "$tools/oldest" --no-deps libstdcxx-ng=7.5
  mkdir "$tools/oldest/link"
  echo "INPUT(\"$tools/oldest/lib/libstdc++.so.6\" -l:libstdc++.a)" >"$tools/oldest/link/libstdc++.so"
  touch "$tools/complete"
)

build_wheel() {
  rm -rf "$build_dir/plain"
  pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$build_dir/plain" "$root" \
    -C "build-dir=$build_dir" -C wheel.py-api=cp310 -C "cmake.toolchain-file=$here/toolchain.cmake" \
    -C cmake.define.POSEIDON_CUDA=ON -C cmake.define.POSEIDON_TESTS=OFF -C cmake.define.POSEIDON_BENCH=OFF
  python "$here/bundle.py" wheel "$build_dir"/plain/*.whl "$root/dist"
}

build_programs() {
  [[ -e $build_dir/CMakeCache.txt ]] || die "build the wheel first"
  cmake -S "$root" -B "$build_dir" --log-level=WARNING -DPOSEIDON_TESTS=ON -DPOSEIDON_BENCH=ON
  cmake --build "$build_dir" --target "${@:2}"
  local names=("${@:2}")
  python "$here/bundle.py" programs "${names[@]/#/$build_dir/bin/}" "$1"
}

[[ $(uname -sm) == 'Linux x86_64' ]] || die "the wheel is built on and for Linux on x86-64"
(($# == 0)) || [[ $1 == programs && $# -ge 3 ]] || die "usage: wheel.sh [programs OUT TARGET...]"
install_tools

unset CC CXX CFLAGS CXXFLAGS LDFLAGS CUDAARCHS CMAKE_ARGS LD_LIBRARY_PATH PKG_CONFIG_PATH PYTHONPATH
export PATH=$tools/bin:$PATH POSEIDON_WHEEL_TOOLS=$tools PYTHONNOUSERSITE=1
if command -v ccache >/dev/null; then
  export CMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
fi
if (($# == 0)); then build_wheel; else build_programs "${@:2}"; fi
