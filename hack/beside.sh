#!/usr/bin/env bash
# beside.sh FIRST SECOND runs make twice at once, with each of two lists of arguments,
# and fails if either does. The second's output is held back until both have ended.
. "$(dirname "$0")/lib.sh"
first=$(mktemp) held=$(mktemp)
trap 'rm -f "$first" "$held"' EXIT

run() { make --no-print-directory $1; }

say "at once: \"make $1\" and \"make $2\""
# Unlike a background job, each part of a pipeline gets Ctrl-C.
statuses=(0 0)
run "$2" &>"$held" | run "$1" 2>&1 | tee "$first" || statuses=("${PIPESTATUS[@]}")
say "meanwhile: make $2"
cat "$held"
if [ "${statuses[1]}" != 0 ]; then
	say "once more, the end of: make $1"
	tail -n 60 "$first"
	die "make $1 failed"
fi
[ "${statuses[0]}" = 0 ] || die "make $2 failed"
