#!/usr/bin/env bash
# fuzz.sh TIME [FLAG...] runs each fuzz target whose name matches $RUN for that long. The flags are for go test.
. "$(dirname "$0")/lib.sh"
cd "$root"
# By default, go test may spend a minute on shrinking each new input, which leaves no time to fuzz.
fuzz() { go test -run '^$' -fuzzminimizetime 100x "$@" 2>&1; }

ran=0 failed=()
while IFS=: read -r file target; do
	[[ $target =~ ${RUN:-.} ]] || continue
	say "$target in ${file%/*}"
	ran=$((ran + 1))
	# go test passes without fuzzing if a build tag hides the target.
	if output=$(fuzz -fuzz "^$target\$" -fuzztime "$@" "./${file%/*}") && [[ $output == *'fuzz: elapsed'* ]]; then
		tail -n 3 <<<"$output"
	else
		printf '%s\n' "$output"
		failed+=("${file%/*}:$target")
	fi
done < <(grep -rHoP --include='*_test.go' '^func \KFuzz\w+' cmd hack pkg test | sort)
((ran > 0)) || die "no fuzz target was found"
((${#failed[@]} == 0)) || die "these failed: ${failed[*]}"
