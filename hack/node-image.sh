#!/usr/bin/env bash
# Builds the root file system of a kind node from packages, for machines that
# cannot pull kindest/node. "base" needs only Debian; "finish" adds Kubernetes.
. "$(dirname "$0")/lib.sh"
[ "$(id -u)" = 0 ] || { as_root "$0" "$@"; exit; }

fs=$cache/node-root
archive=$cache/node.tar
[ ! -e "$archive" ] || exit 0

base() {
	say "building the kind node's base system"
	rm -rf --one-file-system "$fs"
	quietly unshare --mount debootstrap --variant=minbase \
		--include=systemd,systemd-sysv,dbus,conntrack,iptables,nftables,iproute2,ethtool,kmod,procps,libseccomp2 \
		bookworm "$fs"
	rm -rf "$fs"/var/cache/apt "$fs"/var/lib/apt/lists "$fs"/usr/share/{doc,man,locale}
}

# image NAME PROGRAM packs one program as an image that the node imports at boot.
image() {
	local dir=$cache/node-part
	rm -rf "$dir"
	copy_program "$dir" "$2"
	if [ "${2##*/}" = kube-proxy ]; then
		copy_program "$dir" /usr/sbin/xtables-nft-multi
		for link in ip{,6}tables{,-save,-restore}; do ln -s xtables-nft-multi "$dir/usr/local/bin/$link"; done
		tar -C / -c "$(cd / && echo usr/lib/*/xtables)" | tar -C "$dir" -x
	fi
	"$cache/bin/ociarchive" -name "registry.k8s.io/$1" -out "$fs/kind/images/${1%:*}.tar" \
		-entrypoint "/usr/local/bin/${2##*/}" "$(go env GOARCH)=$dir"
	rm -rf "$dir"
}

finish() {
	say "building the kind node image"
	cd "$root"
	go mod download sigs.k8s.io/kind
	cp -r --no-preserve=mode "$(go list -m -f '{{.Dir}}' sigs.k8s.io/kind)"/images/base/files/{etc,kind,usr} "$fs"
	chmod +x "$fs"/usr/local/bin/* "$fs"/kind/bin/*
	mkdir -p "$fs"/{etc/kubernetes/manifests,etc/cni/net.d,kind/images,kind/manifests,opt/cni/bin}

	install "$cache"/docker/usr/bin/{containerd,containerd-shim-runc-v2,ctr} "$cache/docker/usr/sbin/runc" \
		hack/node/{boot,guard-sysctls} "$fs/usr/local/bin"
	install "$cache"/docker/usr/lib/cni/{host-local,loopback,ptp,portmap} "$fs/opt/cni/bin"
	install "$cache"/bin/{kubeadm,kubelet,kubectl} "$fs/usr/bin"
	printf 'v%s' "$kubernetes_version" >"$fs/kind/version"
	for name in cni storage; do
		echo "{apiVersion: v1, kind: ConfigMap, metadata: {name: no-$name, namespace: kube-system}}" >"$fs/kind/manifests/default-$name.yaml"
	done

	# Lowering an OOM score takes CAP_SYS_RESOURCE, which the caller may lack.
	sed -i -e '/base_runtime_spec/d' -e 's/\(discard_unpacked_layers =\) true/\1 false/' \
		-e 's/\(restrict_oom_score_adj =\) false/\1 true/' "$fs/etc/containerd/config.toml"
	install -Dm644 hack/node/import-images.conf "$fs/etc/systemd/system/containerd.service.d/import-images.conf"
	rm -f "$fs"/lib/systemd/system/{multi-user,local-fs,basic}.target.wants/* "$fs"/etc/systemd/system/*.wants/* \
		"$fs"/lib/systemd/system/sysinit.target.wants/systemd-tmpfiles-setup.service
	echo ReadKMsg=no >>"$fs/etc/systemd/journald.conf"
	quietly chroot "$fs" systemctl enable kubelet containerd undo-mount-hacks
	quietly chroot "$fs" systemctl mask systemd-{sysctl,binfmt,modules-load,pstore}.service getty.target \
		proc-sys-fs-binfmt_misc.{automount,mount} sys-kernel-{debug,tracing,config}.mount

	go build -o "$cache/bin/ociarchive" ./hack/ociarchive
	CGO_ENABLED=0 go build -trimpath -o "$cache/bin/pause" ./hack/node/pause
	for name in kube-{apiserver,controller-manager,scheduler,proxy}; do
		image "$name:v$kubernetes_version" "$cache/bin/$name"
	done
	image "etcd:$etcd_version-0" "$cache/bin/etcd"
	image pause:3.10 "$cache/bin/pause"

	tar -C "$fs" -cf "$archive.part" .
	mv "$archive.part" "$archive"
	rm -rf --one-file-system "$fs"
}

"$1"
