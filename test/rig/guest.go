package rig

import (
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"strings"
)

// APIForGuests starts an API server, and returns its URL for a guest. QEMU
// hands what a guest sends to that address to the sandbox's loopback.
func APIForGuests(t T) string {
	t.Helper()
	return "http://" + strings.Replace(StartProxy(t, StartAPIServer(t)).Address, "127.0.0.1", "10.0.2.2", 1)
}

const guestInit = `#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin TMPDIR=/tmp SANDBOX_SCRATCH=/tmp FUSEWATCH_CACHE=/tmp FUSEWATCH_BINARY=fusewatch
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev; mount -t tmpfs tmpfs /tmp
# Kernels differ in which modules need which, so there are two rounds.
for module in %s %[1]s; do insmod /modules/$module.ko 2>/dev/null; done
ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
%[2]s
echo "guest exit status $?"
poweroff -f
`

// RunInGuest boots one of Debian's kernels under emulation, runs a command of
// test/guest/inside there, and returns its output. The fuse module is not loaded.
func RunInGuest(t T, kernel string, args ...string) string {
	t.Helper()
	const network = "virtio virtio_ring virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci failover net_failover virtio_net"
	root, linux := TempDir(t), Cache("linux-"+kernel)
	Write(t, root+"/init", fmt.Sprintf(guestInit, network, "inside "+strings.Join(args, " ")))
	Run(t, "sh", "-ec", `cd "$1"; chmod +x init; mkdir bin modules; shift; cp "$@" bin`, "sh", root,
		"/bin/busybox", Cache("bin", "fusewatch"), Cache("bin", "fixture"), Cache("bin", "inside"))
	Check(t, filepath.WalkDir(linux, func(path string, entry fs.DirEntry, err error) error {
		if name, packing, ok := strings.Cut(filepath.Base(path), ".ko"); ok && strings.Contains(" fuse "+network+" ", " "+name+" ") {
			Run(t, "sh", "-c", map[string]string{"": "cat", ".xz": "busybox xzcat"}[packing]+` "$1" >"$2"`, "sh", path, root+"/modules/"+name+".ko")
		}
		return err
	}))
	Run(t, "sh", "-ec", `cd "$1"; find . | cpio --quiet -o -H newc >"$1.cpio"`, "sh", root)

	images, _ := filepath.Glob(linux + "/boot/vmlinuz-*")
	guest := StartCmd(t, exec.Command("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "1536", "-no-reboot",
		"-nodefaults", "-display", "none", "-serial", "stdio", "-nic", "user,model=virtio-net-pci,ipv6=off",
		"-kernel", images[0], "-initrd", root+".cpio", "-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"))
	guest.SaveOnFailure("console")
	guest.Wait()
	if !strings.Contains(guest.Output(), "guest exit status 0") {
		t.Fatalf("the guest failed:\n%s", guest.Output())
	}
	return guest.Output()
}
