# Shared by the scripts in this folder.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${FUSEWATCH_CACHE:-$root/.cache}
export FUSEWATCH_CACHE=$cache PATH=$cache/bin:$PATH:/usr/sbin:/sbin

kubernetes_version=1.34.3
etcd_version=3.6.5 # the one that this kubeadm expects
stock_node_image=kindest/node:v$kubernetes_version

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

as_root() {
	if [ "$(id -u)" = 0 ]; then
		"$@"
	else
		sudo --preserve-env env "PATH=$PATH" "$@"
	fi
}

# quietly shows a command's output only if it fails.
quietly() {
	local output
	output=$("$@" 2>&1) || { printf '%s\n' "$output" >&2; return 1; }
}

# own_engine succeeds if the user's Docker engine runs and has the stock node image.
own_engine() {
	[ -z "${FUSEWATCH_PRIVATE_ENGINE:-}" ] || return 1
	docker info >/dev/null 2>&1 &&
		{ docker image inspect "$stock_node_image" || docker pull "$stock_node_image"; } >/dev/null 2>&1
}

# copy_program DIR FILE [NAME] copies a program into DIR with its loader and libraries.
copy_program() {
	install -D "$2" "$1/${3:-usr/local/bin/$(basename "$2")}"
	local lib
	for lib in $({ ldd "$2" 2>/dev/null || true; head -c 4096 "$2" | tr '\0' '\n'; } | grep -aoE '/(usr/)?lib[^ ]*\.so[.0-9]*' | sort -u); do
		install -D "$lib" "$1/$lib"
	done
}
