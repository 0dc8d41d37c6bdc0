package hold

import (
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// What one agent writes in the taint, and the attach controller in the status, another agent reads from the Node.
func FuzzNodeRoundTrip(f *testing.F) {
	f.Add(uint32(1798206804), "csi.example.com", "bucket^folder/a")
	f.Add(uint32(0), "d", "")
	f.Fuzz(func(t *testing.T, seconds uint32, driver, handle string) {
		if strings.Contains(driver, "^") {
			t.Skip("no driver has such a name")
		}
		deadline, volume := time.Unix(int64(seconds), 0), fault.Volume{Driver: driver, Handle: handle}
		var node corev1.Node
		node.Spec.Taints = []corev1.Taint{{Key: "other", Value: "1.abcd"}, {Key: policy.Taint, Value: newTaint(deadline, []string{tagOf(volume)}).value}}
		node.Status.VolumesAttached = []corev1.AttachedVolume{
			{Name: corev1.UniqueVolumeName("kubernetes.io/iscsi/" + handle)},
			{Name: corev1.UniqueVolumeName("kubernetes.io/csi/" + driver + "^" + handle)},
		}
		if got, on := Stated(&node); !on || !got.Equal(deadline) || !strings.HasSuffix(taintOf(&node).value, "."+tagOf(volume)) {
			t.Errorf("%v gave the deadline %v", node.Spec.Taints, got)
		}
		if got := attachedTo(&node); !slices.Equal(got, []fault.Volume{volume}) {
			t.Errorf("%v gave %v", node.Status.VolumesAttached, got)
		}
	})
}
