package soak

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/fusewatch/fusewatch/test/rig"
)

// host is a node as /proc and its disk show it. It never looks at a mount of the host, which could make an unmount fail.
type host struct {
	kubelet string
	// data has the volumes' contents. It is the node's path, and shared is the run's.
	data, shared string
	disk         string       // kubelet's directory, without what is mounted in it
	pid          atomic.Int64 // of a process in the node's mount namespace
	boots        atomic.Int64 // it rises before a reboot, and again after it

	mu     sync.Mutex
	latest *census
}

// census is one reading of the node's processes and mounts.
type census struct {
	began   time.Time
	boots   int64
	apps    map[types.UID]int
	daemons []daemon
	mounts  []*mountinfo.Info
}

type daemon struct {
	pid          int
	source, path string
}

func openHost(t rig.T, pid int, kubelet, data, shared string) *host {
	h := &host{kubelet: kubelet, data: data, shared: shared, latest: &census{}}
	h.pid.Store(int64(pid))
	var tree int
	// A mount can be copied only in its own namespace.
	rig.Check(t, rig.InMountsOf(fmt.Sprint("/proc/", pid), func() (err error) {
		tree, err = unix.OpenTree(unix.AT_FDCWD, kubelet, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		return err
	}))
	rig.Check(t, unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Propagation: unix.MS_PRIVATE}))
	t.Cleanup(func() { _ = unix.Close(tree) })
	h.disk = fmt.Sprint("/proc/self/fd/", tree)
	return h
}

var mountPointPatterns = []string{"/pods/*/volumes/kubernetes.io~csi/*/mount", "/plugins/kubernetes.io/csi/*/*/globalmount"}

// setAside lists the files that the agent has moved out of a target or a staging directory.
func (h *host) setAside() (files []string) {
	for _, pattern := range mountPointPatterns {
		found, _ := filepath.Glob(h.disk + "/fusewatch/stranded/*" + pattern + "/*")
		files = append(files, found...)
	}
	return files
}

// mountPoints lists the targets and the staging directories.
func (h *host) mountPoints() (paths []string) {
	for _, pattern := range mountPointPatterns {
		found, _ := filepath.Glob(h.disk + pattern)
		for _, path := range found {
			paths = append(paths, h.kubelet+strings.TrimPrefix(path, h.disk))
		}
	}
	return paths
}

func (h *host) isVolumePath(path string) bool {
	below, ok := strings.CutPrefix(path, h.kubelet+"/")
	return ok && (strings.HasPrefix(below, "plugins/") || strings.Contains(below, "/kubernetes.io~csi/") || strings.Contains(below, "/volume-subpaths/"))
}

func (h *host) beneath(path string) string { return h.disk + strings.TrimPrefix(path, h.kubelet) }

func (h *host) hasFilesBeneath(path string) bool {
	files, _ := os.ReadDir(h.beneath(path))
	return len(files) > 0
}

func (h *host) immutable(concerns func(path string) bool) []string {
	return slices.DeleteFunc(h.mountPoints(), func(path string) bool {
		var stat unix.Statx_t
		return !concerns(path) || unix.Statx(unix.AT_FDCWD, h.beneath(path), 0, 0, &stat) != nil || stat.Attributes&unix.STATX_ATTR_IMMUTABLE == 0
	})
}

// censusPause is the least time between two readings, which all callers share.
const censusPause = 150 * time.Millisecond

// censusAfter returns a reading that began after some time.
func (h *host) censusAfter(since time.Time) *census {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.latest.began.After(since) {
		return h.latest
	}
	time.Sleep(censusPause - time.Since(h.latest.began))
	now := &census{began: time.Now(), apps: map[types.UID]int{}}
	eachProcess(func(pid int, args []string) {
		switch {
		case len(args) < 3 || filepath.Base(args[0]) != "fixture":
		case args[1] == "fs":
			now.daemons = append(now.daemons, daemon{pid, args[3], args[len(args)-1]})
		case args[1] == "app", args[1] == "contain":
			for _, variable := range words(pid, "environ") {
				if uid, ok := strings.CutPrefix(variable, "POD_UID="); ok {
					now.apps[types.UID(uid)] = pid
				}
			}
		}
	})
	now.mounts = mountsOf(int(h.pid.Load()))
	now.boots = h.boots.Load()
	h.latest = now
	return now
}

func eachProcess(f func(pid int, args []string)) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			f(pid, words(pid, "cmdline"))
		}
	}
}

func words(pid int, file string) []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// mountsOf returns nothing for a process that has ended.
func mountsOf(pid int) []*mountinfo.Info {
	file, err := os.Open(fmt.Sprintf("/proc/%d/mountinfo", pid))
	if err != nil {
		return nil
	}
	defer file.Close()
	mounts, _ := mountinfo.GetMountsFromReader(file, nil)
	return mounts
}

// kill returns once the process has ended, and so has closed its files.
func kill(pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(fd)
	_ = unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0)
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(rig.Patience.Milliseconds()))
	}
}

// killAgent also kills the helpers, as the end of the agent's container does.
func killAgent(pid int) {
	_ = unix.Kill(pid, unix.SIGSTOP)
	for _, member := range slices.Backward(rig.Family(pid)) {
		_ = unix.Kill(member, unix.SIGKILL)
	}
}
