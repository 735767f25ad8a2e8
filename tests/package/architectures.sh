#!/usr/bin/env bash
# architectures.sh BUILD: proves that the kernels compile for compute capabilities 7.5 and 8.0.
# BUILD, old_toolkit and wheel.sh compile them all for three others. Only the kernels below differ.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(cd "$1" && pwd)/architectures

if grep -El '__CUDA_ARCH__ *[<>=]' "$root"/{compat,native,src,train_demo} -r | grep -Ev '/native/(common/(mma|pair).cuh|conv/partial_products.cuh|stem/)'; then
  echo "The files above depend on the architecture too. Add their kernels to $0." >&2
  exit 1
fi
cmake -S "$root" -B "$work" -G Ninja -DTWINFUSE_TESTS=OFF -DTWINFUSE_PROGRAMS=OFF -DTWINFUSE_WERROR=ON \
  -DCMAKE_CUDA_ARCHITECTURES='75-real;80-real'
objects=(native/CMakeFiles/twinfuse_hopper.dir/conv/sm90/halo/convolution.cu.o) # No other build optimizes it.
for file in "$root"/native/{stem/*,conv/partial_products}.cu "$root"/native/conv/{halo,linear,lines,lines/dense,pointwise}/*.cu; do
  objects+=("native/CMakeFiles/twinfuse_native.dir/${file#"$root"/native/}.o")
done
ninja -C "$work" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${objects[@]}"
