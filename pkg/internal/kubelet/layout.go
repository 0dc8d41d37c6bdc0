// Package kubelet knows kubelet's disk layout and its containers' own mount tables.
package kubelet

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

const (
	csiPlugin   = "kubernetes.io~csi"
	stagingRoot = "plugins/kubernetes.io/csi"
	recordName  = "vol_data.json"
)

// Dir is kubelet's root directory, absolute and free of symbolic links.
type Dir string

// Place is what kubelet keeps at a path.
type Place struct {
	Pod  fault.PodUID // empty for a staging mount
	Kind fault.UseKind
	Name string
	// Nested is set if the path is below the mount point that kubelet chose.
	Nested bool
	// Record is the folder that should hold the volume's vol_data.json.
	Record string
	// FlexDriver is the driver of a flexVolume, which has no record.
	FlexDriver string
}

// Contains reports whether path is below the kubelet directory.
func (d Dir) Contains(path string) bool {
	return len(path) > len(d) && path[len(d)] == '/' && path[:len(d)] == string(d)
}

// Locate says what a mount point is to kubelet, from its path alone.
func (d Dir) Locate(path string) (Place, bool) {
	if !d.Contains(path) {
		return Place{}, false
	}
	rest := path[len(d)+1:]
	if staged, ok := strings.CutPrefix(rest, stagingRoot+"/"); ok {
		p := strings.SplitN(staged, "/", 4)
		if len(p) < 3 || p[2] != "globalmount" {
			return Place{}, false
		}
		return Place{Nested: len(p) > 3, Record: d.join(stagingRoot, p[0], p[1])}, true
	}
	p := strings.SplitN(rest, "/", 7)
	if len(p) < 5 || p[0] != "pods" || p[1] == "" {
		return Place{}, false
	}
	place := Place{Pod: fault.PodUID(p[1]), Name: p[4], Nested: len(p) > 6}
	switch {
	case p[2] == "volume-subpaths" && len(p) >= 6:
		place.Kind, place.Name = fault.SubPath, p[3]
	case p[2] != "volumes":
		return Place{}, false
	case p[3] == csiPlugin && len(p) >= 6 && p[5] == "mount":
		place.Kind = fault.CSI
	case p[3] == "kubernetes.io~local-volume":
		return Place{Pod: place.Pod, Kind: fault.HostPath, Name: place.Name, Nested: len(p) > 5}, true
	case isFlex(p[3]):
		return Place{Pod: place.Pod, Kind: fault.Flex, Name: place.Name, Nested: len(p) > 5, FlexDriver: flexDriver(p[3])}, true
	default:
		return Place{}, false
	}
	place.Record = d.join("pods", p[1], "volumes", csiPlugin, place.Name)
	return place, true
}

// isFlex also holds for kubelet's built-in types that mount, such as cephfs, which runs ceph-fuse. They have no record either.
func isFlex(plugin string) bool {
	switch name, builtIn := strings.CutPrefix(plugin, "kubernetes.io~"); name {
	case "csi", "local-volume", "empty-dir", "configmap", "secret", "projected", "downward-api", "git-repo":
		return !builtIn
	default:
		return true
	}
}

func flexDriver(plugin string) string { return strings.ReplaceAll(plugin, "~", "/") }

func (d Dir) join(parts ...string) string { return string(d) + "/" + strings.Join(parts, "/") }

// Use describes the pod's mount at a place. Its Volume is zero if the record cannot be read.
func (d Dir) Use(place Place, path string) fault.Use {
	use := fault.Use{Pod: place.Pod, Kind: place.Kind, Name: place.Name, Path: path, Nested: place.Nested}
	use.Volume.Driver = place.FlexDriver
	if place.Record == "" {
		return use
	}
	use.Volume, _ = ReadVolume(place.Record)
	if use.Volume.Driver != "" || place.Kind != fault.SubPath {
		return use
	}
	// kubelet binds subPaths of every kind of volume in the same place. It
	// keeps no folder for a hostPath volume.
	if _, err := os.Lstat(place.Record); err == nil {
		return use
	}
	for _, flex := range d.flexTargetsOf(place.Pod) {
		if flex.Name == place.Name {
			use.Volume = flex.Volume
			return use
		}
	}
	use.Kind = fault.HostPath
	return use
}

// PodOf returns the pod in whose folder a path lies.
func (d Dir) PodOf(path string) (fault.PodUID, bool) {
	rest, inPods := strings.CutPrefix(path, d.join("pods", ""))
	pod, _, below := strings.Cut(rest, "/")
	return fault.PodUID(pod), inPods && below && pod != ""
}

// Pods is the folder of all pods.
func (d Dir) Pods() string { return d.join("pods") }

// PodFolder returns where kubelet keeps a pod's volumes and binds.
func (d Dir) PodFolder(pod fault.PodUID) string { return d.join("pods", string(pod)) }

// TargetPath returns where a driver is told to publish a pod's volume.
func (d Dir) TargetPath(pod fault.PodUID, name string) string {
	return d.join("pods", string(pod), "volumes", csiPlugin, name, "mount")
}

// HasPod reports whether kubelet has a folder for a pod.
func (d Dir) HasPod(pod fault.PodUID) bool {
	_, err := os.Lstat(d.PodFolder(pod))
	return err == nil
}

// Link is a pod's CSI target at which the driver has put a symbolic link, and no mount.
type Link struct {
	fault.Use
	To string
}

// Links lists those among the targets that are not known to be mounted.
func (d Dir) Links(mounted func(path string) bool) (links []Link) {
	for _, use := range d.Targets() {
		if mounted(use.Path) {
			continue
		}
		to, err := os.Readlink(use.Path)
		if err != nil {
			continue
		}
		if !filepath.IsAbs(to) {
			to = filepath.Dir(use.Path) + "/" + to
		}
		use.Volume, _ = ReadVolume(filepath.Dir(use.Path))
		links = append(links, Link{use, filepath.Clean(to)})
	}
	return links
}

// Target returns a pod's use of a CSI volume, without the volume.
func (d Dir) Target(pod fault.PodUID, name string) fault.Use {
	return fault.Use{Pod: pod, Kind: fault.CSI, Name: name, Path: d.TargetPath(pod, name)}
}

// Targets lists the CSI volumes that have a folder in a pod's, mounted or not. It reads no record.
func (d Dir) Targets() (targets []fault.Use) {
	for _, pod := range d.pods() {
		targets = append(targets, d.csiTargetsOf(pod)...)
	}
	return targets
}

// AllTargets is Targets with the flexVolumes.
func (d Dir) AllTargets() (targets []fault.Use) {
	for _, pod := range d.pods() {
		targets = append(append(targets, d.csiTargetsOf(pod)...), d.flexTargetsOf(pod)...)
	}
	return targets
}

func (d Dir) pods() (pods []fault.PodUID) {
	for _, name := range names(d.Pods()) {
		pods = append(pods, fault.PodUID(name))
	}
	return pods
}

func (d Dir) csiTargetsOf(pod fault.PodUID) (targets []fault.Use) {
	for _, name := range names(d.PodFolder(pod) + "/volumes/" + csiPlugin) {
		targets = append(targets, d.Target(pod, name))
	}
	return targets
}

func (d Dir) flexTargetsOf(pod fault.PodUID) (targets []fault.Use) {
	volumes := d.PodFolder(pod) + "/volumes"
	for _, plugin := range names(volumes) {
		if !isFlex(plugin) {
			continue
		}
		for _, name := range names(volumes + "/" + plugin) {
			targets = append(targets, fault.Use{Pod: pod, Kind: fault.Flex, Name: name, Volume: fault.Volume{Driver: flexDriver(plugin)}, Path: volumes + "/" + plugin + "/" + name})
		}
	}
	return targets
}

// CSIUses lists the targets of which kubelet has a record, with their volumes.
func (d Dir) CSIUses() (uses []fault.Use) {
	for _, use := range d.Targets() {
		var err error
		if use.Volume, err = ReadVolume(filepath.Dir(use.Path)); err == nil {
			uses = append(uses, use)
		}
	}
	return uses
}

// ReadVolume reads the vol_data.json in a folder. kubelet does not write it atomically.
func ReadVolume(folder string) (fault.Volume, error) {
	record, err := readRecord(folder)
	return record.Volume, err
}

// Record is what a vol_data.json says.
type Record struct {
	fault.Volume
	// SELinuxContext is set if kubelet has had the volume mounted with one.
	SELinuxContext string
}

// AwaitRecord is for one who acts on a single reading. At each publish, kubelet empties the file and then writes it.
func AwaitRecord(folder string) (Record, error) {
	for {
		record, err := readRecord(folder)
		if !errors.Is(err, io.EOF) || !isFresh(filepath.Join(folder, recordName)) {
			return record, err
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// isFresh reports whether kubelet may still be about to write a file that it has emptied.
func isFresh(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && time.Since(info.ModTime()).Abs() < 3*time.Second
}

func readRecord(folder string) (Record, error) {
	file, err := os.OpenFile(filepath.Join(folder, recordName), os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return Record{}, err
	}
	defer file.Close()
	_ = file.SetReadDeadline(time.Now().Add(time.Second)) // takes effect only on a pipe
	return parseRecord(io.LimitReader(file, 1<<20))
}

// TornDown reports whether kubelet has removed the vol_data.json in a folder.
func TornDown(folder string) bool {
	_, err := os.Lstat(filepath.Join(folder, recordName))
	return os.IsNotExist(err)
}

func parseRecord(r io.Reader) (Record, error) {
	var record struct {
		Driver  string `json:"driverName"`
		Handle  string `json:"volumeHandle"`
		Context string `json:"seLinuxMountContext"`
	}
	if err := json.NewDecoder(r).Decode(&record); err != nil {
		return Record{}, fmt.Errorf("%s: %w", recordName, err)
	}
	if record.Driver == "" || strings.Contains(record.Driver, "/") {
		return Record{}, fmt.Errorf("%s: bad driver name %q", recordName, record.Driver)
	}
	return Record{fault.Volume{Driver: record.Driver, Handle: record.Handle}, record.Context}, nil
}

// RegistrationSockets lists the sockets through which plugins register with kubelet.
func (d Dir) RegistrationSockets() []string {
	var sockets []string
	for _, name := range names(d.join("plugins_registry")) {
		sockets = append(sockets, d.join("plugins_registry", name))
	}
	return sockets
}

// ConventionalSocket returns the registration socket that most drivers use.
func (d Dir) ConventionalSocket(driver string) string {
	return d.join("plugins_registry", driver+"-reg.sock")
}

// names lists a folder without looking at its entries, which may be dead mounts.
func names(folder string) (list []string) {
	// An os.File would double the cost, and the guard lists each pod's folders after each change of mounts.
	fd, err := unix.Open(folder, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	var entries [4096]byte
	for {
		n, err := unix.ReadDirent(fd, entries[:])
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil, n == 0:
			return list
		default:
			_, _, list = unix.ParseDirent(entries[:n], -1, list)
		}
	}
}
