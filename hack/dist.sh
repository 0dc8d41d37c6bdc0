#!/usr/bin/env bash
# dist.sh VERSION packs the binaries in dist/ and the chart. The same source and Go version give the same bytes.
. "$(dirname "$0")/lib.sh"
cd "$root/dist"
"$root/hack/image.sh" agent "fusewatch-$1.oci.tar" "$1" amd64=fusewatch-linux-amd64 arm64=fusewatch-linux-arm64
# "helm package" would record the time.
cp -r "$root/deploy/chart" fusewatch
sed -i -e "s/^version:.*/version: $1/" -e "s/^appVersion:.*/appVersion: \"$1\"/" fusewatch/Chart.yaml
find fusewatch -type f | LC_ALL=C sort | tar -c -T - --format=ustar --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=644 |
	gzip -n >"fusewatch-$1.tgz"
rm -r fusewatch
sha256sum fusewatch-* | tee SHA256SUMS
