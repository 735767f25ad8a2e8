#!/usr/bin/env bash
# A build folder and a ccache that move to an older CPU must not keep the newer one's instructions.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CCACHE_DIR=$work/ccache

cat >"$work/g++" <<'END'
#!/usr/bin/env bash
exec g++ "${@/#-march=native/-march=$CPU}"
END
chmod +x "$work/g++"
echo 'float add(float a, float b) { return a + b; }' >"$work/add.cpp"
cat >"$work/CMakeLists.txt" <<'END'
cmake_minimum_required(VERSION 3.22)
project(moved CXX)
include(${ROOT}/cmake/native_cpu.cmake)
add_library(add add.cpp)
twinfuse_native_cpu(add)
END

# expect CPU INSTRUCTION
expect() {
  export CPU=$1
  CXX="$work/g++ -O1" cmake -S "$work" -B "$work/build" -G Ninja -DROOT="$root" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
  cmake --build "$work/build"
  objdump --disassemble "$work/build/libadd.a" | grep -w "$2" || {
    echo "The build for $1 has no $2." >&2
    exit 1
  }
}
expect haswell vaddss
expect x86-64 addss
