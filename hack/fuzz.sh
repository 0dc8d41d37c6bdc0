#!/usr/bin/env bash
# fuzz.sh TIME runs each fuzz target for that long.
. "$(dirname "$0")/lib.sh"
cd "$root"
grep -rHoP --include='*_test.go' '^func \KFuzz\w+' pkg | while IFS=: read -r file target; do
	say "$target in ${file%/*}"
	go test -run '^$' -fuzz "^$target\$" -fuzztime "$1" "./${file%/*}" | tail -n 4
done
