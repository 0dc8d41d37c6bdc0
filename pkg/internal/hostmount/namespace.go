package hostmount

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
)

// namespace is a mount namespace that the helper's thread visits for one call at a time. Its working directory
// is then the host's /proc. No other path is trusted there, since a container decides what its paths lead to.
type namespace struct {
	process kubelet.Process // one that is in it
	fd      int
}

// home has descriptors of the host's mount namespace and of its /proc. They last as long as the helper.
type home struct{ namespace, proc int }

var openHome = sync.OnceValues(func() (home, error) {
	namespace, namespaceErr := unix.Open("/proc/thread-self/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	proc, procErr := unix.Open("/proc", unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return home{namespace, proc}, errors.Join(namespaceErr, procErr)
})

func hostProcess() kubelet.Process { return kubelet.Process{PID: mounts.HostProcess()} }

// errForeign is for a namespace whose mounts a container may change. The kernel would not
// lock the flags of a mount that is put there, so a read-only one could be made writable.
var errForeign = errors.New("it belongs to another user namespace")

// errEnded is for a process that has ended since it was listed.
var errEnded = errors.New("the process has ended")

// enter's caller must leave.
func enter(process kubelet.Process) (*namespace, error) {
	fd, err := unix.Open("/proc/"+process.PID+"/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH) {
		return nil, errEnded
	} else if err != nil {
		return nil, fmt.Errorf("open the mount namespace of process %s: %w", process.PID, err)
	}
	n := &namespace{process, fd}
	// Process IDs are reused.
	if name, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", fd)); process.Namespace != "" && name != process.Namespace {
		n.leave()
		return nil, errEnded
	}
	if !ownedByOurUsers(fd) {
		n.leave()
		return nil, errForeign
	}
	return n, nil
}

func ownedByOurUsers(namespace int) bool {
	owner, err := unix.IoctlRetInt(namespace, unix.NS_GET_USERNS)
	if err != nil {
		return false
	}
	defer unix.Close(owner)
	var theirs, ours unix.Stat_t
	return unix.Fstat(owner, &theirs) == nil && unix.Stat("/proc/self/ns/user", &ours) == nil && theirs.Ino == ours.Ino
}

func (n *namespace) leave() { _ = unix.Close(n.fd) }

// do runs a function in the namespace. It needs CAP_SYS_ADMIN and CAP_SYS_CHROOT, and the thread that mounts.InHost has set up.
func (n *namespace) do(f func() error) error {
	host, err := openHome()
	if err == nil {
		err = unix.Setns(n.fd, unix.CLONE_NEWNS)
	}
	if err != nil {
		return fmt.Errorf("enter the mount namespace of process %s: %w", n.process.PID, err)
	}
	defer func() {
		if err := unix.Setns(host.namespace, unix.CLONE_NEWNS); err != nil {
			panic(err) // the helper must not take a container's paths for the host's
		}
	}()
	if err := unix.Fchdir(host.proc); err != nil {
		return err
	}
	return f()
}

// table has paths from the namespace's root, whatever root its processes have chosen.
func (n *namespace) table() (table *mounts.Table, err error) {
	read := mounts.ReadUntrusted
	if n.process == hostProcess() {
		read = mounts.Read
	}
	err = n.do(func() (err error) {
		table, err = read("thread-self/mountinfo")
		return err
	})
	return table, err
}

// descriptorPath names a descriptor for a call that takes only paths, on a namespace's thread.
func descriptorPath(fd int) string { return fmt.Sprint("thread-self/fd/", fd) }

// inEachContainer visits each mount namespace of some processes once. It returns a process of each that it may not enter.
func inEachContainer(processes []kubelet.Process, visit func(*namespace) error) (foreign []kubelet.Process, err error) {
	seen := map[string]bool{}
	for _, process := range processes {
		if seen[process.Namespace] {
			continue
		}
		n, err := enter(process)
		seen[process.Namespace] = !errors.Is(err, errEnded)
		switch {
		case errors.Is(err, errForeign):
			foreign = append(foreign, process)
		case errors.Is(err, errEnded):
		case err != nil:
			return nil, err
		default:
			err = visit(n)
			n.leave()
			if err != nil {
				return nil, err
			}
		}
	}
	return foreign, nil
}
