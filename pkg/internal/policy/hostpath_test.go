package policy

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
)

func TestTheVerdictOnAHostMount(t *testing.T) {
	const live, dead = fault.Healthy, fault.Dead
	type host = map[string]fault.State
	for name, c := range map[string]struct {
		path        string
		points      []string
		host        host
		state       fault.State
		propagation Propagation
		deadVolume  bool
		want        Reason
	}{
		"it is back":                        {"/mnt/a/x", []string{"/mnt/a"}, host{"/mnt/a": live}, dead, NoPropagation, false, MountDead},
		"it is back, and not listed":        {"/srv/a", []string{"/srv/a"}, host{"/srv/a": live}, dead, NoPropagation, false, HostPathNotListed},
		"it is back, and not probed yet":    {"/mnt/a", []string{"/mnt/a"}, host{"/mnt/a": fault.Unprobed}, dead, NoPropagation, false, LookingUp},
		"only a mount above it is live":     {"/mnt/a/b", []string{"/mnt/a/b"}, host{"/mnt/a": live}, dead, NoPropagation, false, HostPath},
		"the pod's bind of it is not back":  {"/mnt/bind", []string{"/mnt/a", "/mnt/bind"}, host{"/mnt/a": live}, dead, NoPropagation, false, HostPath},
		"another bind of it is still dead":  {"/mnt/b", []string{"/mnt/a", "/mnt/b"}, host{"/mnt/a": dead, "/mnt/b": live}, dead, NoPropagation, false, MountDead},
		"the path is a link to it":          {"/mnt/a", []string{"/var/mnt/a"}, host{"/var/mnt/a": live}, dead, NoPropagation, false, MountDead},
		"the pod runs the daemon":           {"/mnt/a", []string{"/mnt/a"}, host{"/mnt/a": live}, dead, ToHost, false, ""},
		"on the bare folder":                {"/mnt/a", []string{"/mnt/a"}, host{"/mnt/a": live}, fault.Missing, NoPropagation, false, BareHostPath},
		"a replacement would be there too":  {"/mnt/a", []string{"/mnt/a"}, nil, fault.Missing, NoPropagation, true, BareHostPath},
		"a replacement would get the mount": {"/mnt/a", []string{"/mnt/a"}, host{"/mnt/a": live}, fault.Missing, NoPropagation, true, MountDead},
	} {
		n := newNode(time.Minute)
		n.Config.HostPaths, n.Snapshot.HostMounts = []string{"/mnt"}, c.host
		faults := []fault.Fault{{Use: fault.Use{Path: "/data"}, Condition: fault.Condition{State: c.state, Noticed: death}, Where: fault.InContainer, HostPoints: c.points}}
		if c.deadVolume {
			faults = append(faults, faultOf("d", dead))
		}
		volume := PodVolume{Source: Source{Kind: fault.HostPath, Name: "host", HostPath: c.path}, Mounts: []VolumeMount{{Path: "/data", Propagation: c.propagation}}}
		n.pod("pod", Pod{Owner: set, Volumes: []PodVolume{volume}}, faults...)
		var got Reason
		if planned := n.Plan().Cases["pod"]; planned != nil {
			got = planned.Verdict.Reason
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
