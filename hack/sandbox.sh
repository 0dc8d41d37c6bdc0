#!/usr/bin/env bash
# sandbox.sh [--nice] [--docker] COMMAND... runs a command as root in new mount, network,
# PID, UTS, IPC and cgroup namespaces. Nothing that it mounts, starts or sends
# outlives it or leaves the machine. With --docker it gets an engine and a kind
# node image: the user's own if there are any, else private ones. With --nice it
# gets a tenth of the processor time that others want, which is enough to keep an engine alive.
. "$(dirname "$0")/lib.sh"

# hierarchies prints "mount point, type, controllers, our cgroup" for each cgroup mount.
hierarchies() {
	local target type options controllers path
	findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS | while read -r target type options; do
		while IFS=: read -r _ controllers path; do
			if [[ $type$controllers == cgroup2 || ($type == cgroup && -n $controllers && ,$options, == *,$controllers,*) ]]; then
				echo "$target $type ${controllers:-rw} $path"
			fi
		done </proc/self/cgroup
	done
}

outside() {
	export SANDBOX_HIERARCHIES SANDBOX_SCRATCH
	SANDBOX_HIERARCHIES=$(hierarchies)
	SANDBOX_SCRATCH=$(mkdir -p "$cache" && mktemp -d "$cache/sandbox.XXXXXX")
	groups=()
	trap clean_up EXIT
	while read -r target _ controllers path; do
		group=$target$path/fusewatch-$$
		mkdir "$group"
		groups+=("$group")
		[[ $controllers != *cpuset* ]] || cp "$target$path"/cpuset.{cpus,mems} "$group"
		# A process's niceness counts only within its own group.
		[[ -z ${SANDBOX_NICE:-} || ! -e $group/cpu.shares ]] || echo 110 >"$group/cpu.shares"
	done <<<"$SANDBOX_HIERARCHIES"
	(
		for group in "${groups[@]}"; do echo $BASHPID >"$group/cgroup.procs"; done
		exec unshare --mount --net --pid --uts --ipc --cgroup --kill-child --mount-proc "$0" --inside "$@"
	) <&0 &
	sandbox=$!
	trap 'exit 130' INT TERM HUP
	wait "$sandbox"
}

clean_up() {
	trap '' INT TERM HUP
	[ -z "$(jobs -rp)" ] || { say "cleaning up"; kill -KILL "$sandbox"; wait "$sandbox" || true; } 2>/dev/null
	for group in "${groups[@]}"; do
		for _ in {1..150}; do
			find "$group" -depth -type d -delete 2>/dev/null && break
			sleep 0.1
		done
	done
	rm -rf --one-file-system "$SANDBOX_SCRATCH"
}

inside() {
	ip link set lo up
	mount -t sysfs sysfs /sys
	grep -q '^/sys/fs/cgroup ' <<<"$SANDBOX_HIERARCHIES" || mount -t tmpfs tmpfs /sys/fs/cgroup
	while read -r target type controllers _; do
		mkdir -p "$target"
		mount -t "$type" -o "$controllers" cgroup "$target"
	done <<<"$SANDBOX_HIERARCHIES"
	mount -t tmpfs tmpfs /run
	export TMPDIR=/run/tmp
	mkdir "$TMPDIR"
	if [ "$1" = --docker ]; then
		shift
		start_docker
	fi
	mount --make-rshared /
	# This shell stays PID 1, and reaps orphans.
	"$@"
}

start_docker() {
	say "starting a private Docker engine"
	local scratch=$SANDBOX_SCRATCH
	mkdir -p "$scratch"/{var/lib,etc,work,lib,lib-work}
	ln -s /run "$scratch/var/run"
	mount --bind "$scratch/var" /var
	mount -t tmpfs tmpfs /opt
	mount -t overlay -o "lowerdir=/etc,upperdir=$scratch/etc,workdir=$scratch/work" overlay /etc
	rm -f /etc/resolv.conf /etc/docker/daemon.json
	echo 'nameserver 127.0.0.1' >/etc/resolv.conf
	if [ ! -d /lib/modules ]; then
		mount -t overlay -o "lowerdir=/usr/lib,upperdir=$scratch/lib,workdir=$scratch/lib-work" overlay /usr/lib
		mkdir /lib/modules
	fi
	if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
		# Under cgroup v2, a group that hands controllers down may hold no process.
		mkdir /sys/fs/cgroup/init
		echo 1 >/sys/fs/cgroup/init/cgroup.procs
	fi
	"$root/hack/node/guard-sysctls"
	mount --make-rshared /
	unset DOCKER_HOST DOCKER_CONTEXT
	export PATH=$cache/docker/usr/bin:$cache/docker/usr/sbin:$PATH FUSEWATCH_NODE_IMAGE=fusewatch-node:offline
	local log=$cache/logs/dockerd-${scratch##*.}.log
	mkdir -p "$cache/logs"
	dockerd --oom-score-adjust 0 --exec-opt native.cgroupdriver=cgroupfs --default-runtime bounded \
		--add-runtime "bounded=$root/hack/node/runc-within-bounds" >"$log" 2>&1 &
	until docker info >/dev/null 2>&1; do
		kill -0 $! 2>/dev/null || die "dockerd did not start: see $log"
		sleep 0.1
	done
}

if [ "$1" = --inside ]; then
	shift
	inside "$@"
elif [ "$1" = --nice ]; then
	shift
	SANDBOX_NICE=yes exec nice -n 10 "$0" "$@"
elif [ "$1" = --docker ] && own_engine; then
	shift
	FUSEWATCH_NODE_IMAGE=$stock_node_image exec "$@"
elif [ "$(id -u)" != 0 ]; then
	as_root "$0" "$@"
else
	outside "$@"
fi
