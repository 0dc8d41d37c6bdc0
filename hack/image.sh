#!/usr/bin/env bash
# Writes OCI image archives with no container engine and no base image.
#   image.sh agent OUT VERSION ARCH=BINARY...   what the Dockerfile builds
#   image.sh fixture OUT                        the test fixture, with a real libfuse daemon
. "$(dirname "$0")/lib.sh"
(cd "$root" && go build -trimpath -o "$cache/bin/ociarchive" ./hack/ociarchive)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

kind=$1 out=$2
if [ "$kind" = agent ]; then
	version=$3 roots=()
	for pair in "${@:4}"; do
		install -D "${pair#*=}" "$work/${pair%%=*}/usr/local/bin/fusewatch"
		roots+=("${pair%%=*}=$work/${pair%%=*}")
	done
	ociarchive -name "docker.io/library/fusewatch:$version" -out "$out" -entrypoint /usr/local/bin/fusewatch -cmd run "${roots[@]}"
else
	copy_program "$work" "$cache/bin/fixture"
	copy_program "$work" "$(command -v bindfs)"
	mkdir "$work/real"
	ln -s real "$work/linked"
	ociarchive -name docker.io/library/fixture:test -out "$out" -entrypoint /usr/local/bin/fixture "$(go env GOARCH)=$work"
fi
