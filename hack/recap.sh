#!/usr/bin/env bash
# recap.sh COMMAND... runs "go test -v", and ends by repeating what the failed
# tests said. Parallel tests scatter that over thousands of lines. A data race
# fails every test that is running, so the race detector's reports follow. Each
# failed test's first line comes last, for a reader who has only the log's end.
set -uo pipefail
output=$(mktemp)
trap 'rm -f "$output"' EXIT
"$@" 2>&1 | tee "$output" && exit
status=$?
awk '
	/^WARNING: DATA RACE/, /^==================/ { races = races $0 "\n"; next }
	/^=== (RUN|CONT|NAME) / { test = $3; next }
	/^ *--- FAIL: / { failed[++count] = $3; next }
	/^    / && !/^ *--- / { said[test] = said[test] $0 "\n" }
	END { for (i = 1; i <= count; i++) if (said[failed[i]] != "") printf "\n==> %s failed:\n%s", failed[i], said[failed[i]] }
	END { if (races != "") printf "\n==> the race detector said:\n%s", races }
	END { for (i = 1; i <= count; i++) if (split(said[failed[i]], lines, "\n")) printf "\n==> %s first said:\n%s\n", failed[i], lines[1] }
' "$output"
exit "$status"
