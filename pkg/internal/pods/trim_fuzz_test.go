package pods

import (
	"encoding/json"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// A pod's author chooses the keys of its labels and its nodeSelector, and those appear among the managed fields too.
func FuzzNamesItsNode(f *testing.F) {
	f.Add("nodeName", "", "")
	f.Add("nodeName", "", "binding")
	f.Add("nodeSelector", "nodeName", "")
	f.Add("NodeName", `"f:nodeName"`, "")
	f.Fuzz(func(t *testing.T, field, key, subresource string) {
		type set map[string]set
		raw, err := json.Marshal(set{"f:metadata": {"f:labels": {"f:" + key: {}}}, "f:spec": {"f:" + field: {"f:" + key: {}}}})
		if err != nil {
			t.Fatal(err)
		}
		var pod corev1.Pod
		pod.ManagedFields = []metav1.ManagedFieldsEntry{{}, {Subresource: subresource, FieldsV1: &metav1.FieldsV1{Raw: raw}}}
		if want := field == "nodeName" && subresource == ""; namesItsNode(&pod) != want {
			t.Errorf("%s of subresource %q gave %t", raw, subresource, !want)
		}
	})
}
