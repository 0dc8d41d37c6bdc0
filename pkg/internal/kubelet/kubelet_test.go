package kubelet

import (
	"strings"
	"testing"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

const csiRecord = "/k/pods/u/volumes/kubernetes.io~csi/v"

var places = map[string]Place{
	csiRecord + "/mount":                              {Pod: "u", Kind: fault.CSI, Name: "v", Record: csiRecord},
	csiRecord + "/mount/a/b":                          {Pod: "u", Kind: fault.CSI, Name: "v", Record: csiRecord, Nested: true},
	"/k/pods/u/volume-subpaths/v/app/0":               {Pod: "u", Kind: fault.SubPath, Name: "v", Record: csiRecord},
	"/k/pods/u/volumes/vendor~driver/v":               {Pod: "u", Kind: fault.Flex, Name: "v", FlexDriver: "vendor/driver"},
	"/k/pods/u/volumes/kubernetes.io~local-volume/v":  {Pod: "u", Kind: fault.HostPath, Name: "v"},
	"/k/plugins/kubernetes.io/csi/d/sum/globalmount":  {Record: "/k/plugins/kubernetes.io/csi/d/sum"},
	"/k/pods/u/volumes/kubernetes.io~empty-dir/v/sub": {},
	"/k/plugins/kubernetes.io/csi/d/sum/other":        {},
	"/k2/pods/u/volumes/kubernetes.io~csi/v/mount":    {},
	csiRecord:   {},
	"/k/pods/u": {},
}

func TestLocate(t *testing.T) {
	for path, want := range places {
		if got, ok := Dir("/k").Locate(path); got != want || ok != (want != Place{}) {
			t.Errorf("%s is %+v, want %+v", path, got, want)
		}
	}
}

func FuzzLocate(f *testing.F) {
	for path := range places {
		f.Add(path)
	}
	f.Fuzz(func(t *testing.T, path string) {
		place, ok := Dir("/k").Locate(path)
		if ok && place.Pod != "" && !strings.HasPrefix(path, "/k/pods/"+string(place.Pod)+"/volume") {
			t.Errorf("%q was given to pod %q", path, place.Pod)
		}
	})
}

const uid = "0f8fad5b-d9cb-469f-a165-70867728950e"

var cgroups = map[string]fault.PodUID{
	"0::/kubepods/burstable/pod" + uid + "/abc\n": uid,
	"1:cpu:/\n0::/../kubepods.slice/kubepods-besteffort-pod" + strings.ReplaceAll(uid, "-", "_") + ".slice/cri-containerd-abc.scope\n": uid,
	"0::/kubepods/pod11111111-1111-1111-1111-111111111111/node/kubepods/pod" + uid + "/abc\n":                                          uid,
	"0::/kubepods/pod0123456789abcdef0123456789abcdef/abc\n":                                                                           "0123456789abcdef0123456789abcdef",
	"0::/kubepods/pod" + uid + "/abc/pod22222222-2222-2222-2222-222222222222\n":                                                        uid,
	"0::/system.slice/podman.service\n":                                                                                                "",
}

func isOurs(pod fault.PodUID) bool { return !strings.HasPrefix(string(pod), "1111") }

func TestPodOf(t *testing.T) {
	for text, want := range cgroups {
		if got, _ := podOf(text, isOurs); got != want {
			t.Errorf("%q is of pod %q, want %q", text, got, want)
		}
	}
}

func FuzzPodOf(f *testing.F) {
	for text := range cgroups {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if pod, ok := podOf(text, isOurs); ok && (len(pod) < 32 || strings.Trim(string(pod), "0123456789abcdef-") != "") {
			t.Errorf("%q is no UID", pod)
		}
	})
}

func FuzzParseVolume(f *testing.F) {
	f.Add(`{"driverName":"d","volumeHandle":"h","specVolID":"v"}`)
	f.Add(`{"driverName":"../d"}`)
	f.Add(`{"driverName":"d`)
	f.Fuzz(func(t *testing.T, text string) {
		volume, err := parseRecord(strings.NewReader(text))
		if (err == nil) != (volume.Driver != "") || strings.Contains(volume.Driver, "/") {
			t.Errorf("got %+v, %v", volume, err)
		}
	})
}
