#!/usr/bin/env bash
# beside.sh FIRST SECOND runs make twice at once, with each of two lists of arguments,
# and fails if either does. The second's output is held back until both have ended.
. "$(dirname "$0")/lib.sh"
held=$(mktemp)
trap 'rm -f "$held"' EXIT

run() { make --no-print-directory $1; }

say "at once: \"make $1\" and \"make $2\""
# Unlike a background job, each part of a pipeline gets Ctrl-C.
statuses=(0 0)
run "$2" &>"$held" | run "$1" || statuses=("${PIPESTATUS[@]}")
say "meanwhile: make $2"
cat "$held"
[ "${statuses[1]}" = 0 ] || die "make $1 failed: see above the last \"meanwhile\""
[ "${statuses[0]}" = 0 ] || die "make $2 failed"
