#!/usr/bin/env bash
# c_interface_test.sh C_COMPILER RELEASE_FOLDER SHARED_LIBRARY: all that the released C header declares is as it
# was, and a program that was linked with the release finds it.
set -euo pipefail
compiler=$1 released=$2/include library=$3
today=$(dirname "$0")/../../include
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() { echo "$1" && exit 1; }

header=$("$compiler" -E -P "$released/twinfuse/twinfuse.h" | grep -v '^ *#' | tr '\n' ' ')
prototypes=$(tr ';' '\n' <<<"$header" | grep -E '\btwinfuse_[a-z_]+\(')

# Prints each constant, and each member's offset and size. It compiles only if the prototypes are the same.
program() {
  local type members
  cat <<'END'
#include <stdio.h>
#include <twinfuse/twinfuse.h>
#define SHOW(value) printf("%s is %ld\n", #value, (long)(value));
#define MEMBER(type, name) SHOW(offsetof(type, name)) SHOW(sizeof(((type*)0)->name))
END
  echo "${prototypes//$'\n'/;$'\n'};"
  echo 'int main(void) { SHOW(sizeof(twinfuse_tensor))' # The one struct that may not grow.
  grep -oE '\bTWINFUSE_\w+ =' <<<"$header" | sed -E 's/(\w+) =/SHOW(\1)/'
  grep -oE 'struct twinfuse_\w+ \{[^}]*' <<<"$header" | while read -r _ type _ members; do
    tr ';' '\n' <<<"$members" | sed -nE "s/\[.*|\)\(.*//; s/.*\b(\w+)$/MEMBER($type, \1)/p"
  done
  echo '}'
}

program >"$work/layout.c"
"$compiler" -I "$released" "$work/layout.c" -o "$work/released"
"$compiler" -I "$today" "$work/layout.c" -o "$work/today" || fail "^ A released declaration has changed."
"$work/released" >"$work/released.txt"
"$work/today" | diff "$work/released.txt" - || fail "^ A released constant or member has changed."

# A linked program names the library and each function's version.
[[ $(readelf -d "$library") == *'[libtwinfuse.so.0]'* ]] || fail "The soname is no longer libtwinfuse.so.0."
nm -D --defined-only "$library" | sed 's/.* //; s/@@/@/' >"$work/exported"
if grep -oE '\btwinfuse_[a-z_]+\(' <<<"$prototypes" | sed 's/(/@TWINFUSE_C/' | grep -vxFf "$work/exported"; then
  fail "^ The library no longer exports these."
fi
