#!/usr/bin/env bash
# wheel.sh BUILD: builds the wheel as ./dev wheel does, and trains with it in the environment of tests/python/run.
# It is for compute capability 12.0, the newest, unless $CUDAARCHS says otherwise.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(cd "$1" && pwd)
work=$build/wheel
python=$build/python-tests/venv/bin/python

rm -rf "$work/out" "$work/site"
# Unoptimized, it builds in two thirds of the time.
CUDAARCHS=${CUDAARCHS:-120-real} CUDAFLAGS=--Ofast-compile=max \
  CMAKE_ARGS='-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DCMAKE_CUDA_FLAGS_RELEASE=-O0' "$root/tools/wheel/run" "$work" "$work/out"
"$python" -m pip install --quiet --disable-pip-version-check --no-index --target "$work/site" \
  "$work"/out/twinfuse-*-py3-none-manylinux_2_28_x86_64.whl
library=$work/site/twinfuse/libtwinfuse.so
if readelf --dynamic "$library" | grep -E 'libstdc\+\+|libgcc|RPATH|RUNPATH'; then
  echo "The wheel's library depends on the above." >&2
  exit 1
fi
readelf --section-headers --wide "$library" | grep nv_fatbin >/dev/null
env -u TWINFUSE_LIBRARY PYTHONPATH="$work/site" PYTHONPYCACHEPREFIX="$build/python-tests/bytecode" \
  "$python" "$root/examples/fuse_resnet.py"
