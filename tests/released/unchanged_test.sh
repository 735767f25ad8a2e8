#!/usr/bin/env bash
# unchanged_test.sh VERSION: each file in that release's SHA256SUMS is as released, in its frozen copy if there is
# one, or else in its own place.
set -euo pipefail
cd "$(dirname "$0")/../.."
frozen=tests/released/$1
status=0

fail() { echo "$1" && status=1; }
has_sum() { [[ -f $1 && $(sha256sum <"$1") == "$2 "* ]]; }

while read -r sum path; do
  if [[ ! -e $frozen/$path ]]; then
    has_sum "$path" "$sum" ||
      fail "$path: copy the released file to tests/released/ before changing this example, as $frozen/$path."
  elif ! has_sum "$frozen/$path" "$sum"; then
    fail "$frozen/$path is not as released. Never edit it."
  elif [[ $path == *.py ]] && ! grep -qF "$frozen/$path" tests/python/run; then
    fail "Nothing runs $frozen/$path. Add it to tests/python/run."
  fi
done <"$frozen/SHA256SUMS"
exit "$status"
