package quobyte

import (
	"encoding/json"
	"fmt"
	"io"
	"reflect"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func FuzzFlags(f *testing.F) {
	f.Add("csi.quobyte.com", "node", int64(5*time.Second), 10, true)
	f.Add("--role=cache", "a=b", int64(1), 1, false)
	f.Add("", "node", int64(0), -1, true)
	f.Fuzz(func(t *testing.T, driver, node string, interval int64, count int, joined bool) {
		want := Flags{Role: RoleMonitor, Driver: driver, Node: node, ServiceURL: "http://cache/", Interval: time.Duration(interval), BatchSize: count, ParallelKills: count}
		var args []string
		for _, flag := range [][2]string{
			{"node_name", node}, {"driver_name", driver}, {"role", "Monitor"}, {"service_url", want.ServiceURL},
			{"monitoring_interval", want.Interval.String()}, {"pod_lookup_batch_size", fmt.Sprint(count)}, {"parallel_kills", fmt.Sprint(count)},
		} {
			if joined {
				args = append(args, "--"+flag[0]+"="+flag[1])
			} else {
				args = append(args, "-"+flag[0], flag[1])
			}
		}
		got, err := ParseFlags(args, io.Discard)
		valid := driver != "" && node != "" && interval > 0 && count > 0
		if !Invoked(args) || (err == nil) != valid || valid && got != want {
			t.Errorf("%q gave %+v, %v", args, got, err)
		}
		if own := append([]string{"run"}, args...); Invoked(own) {
			t.Errorf("%q was taken for the pod killer's", own)
		}
	})
}

// A pod that lost a field on its way from the cache to the monitor could lose its protection.
func FuzzPodRoundTrip(f *testing.F) {
	f.Add("web", "ReplicaSet", "report", uint32(30), uint32(1798206804), uint8(0b0101))
	f.Add("", "", "", uint32(0), uint32(0), uint8(0b11010))
	f.Fuzz(func(t *testing.T, name, kind, annotation string, grace, created uint32, switches uint8) {
		if !utf8.ValidString(name + " " + kind + " " + annotation) {
			t.Skip("the API server sends only UTF-8")
		}
		on := func(bit int) bool { return switches>>bit&1 == 1 }
		sent := &policy.Pod{
			Namespace: "namespace", Name: name, UID: "uid", Key: fault.PodUID("key" + name), Owner: policy.Owner{Kind: kind, Name: name}, Annotation: annotation,
			Static: on(0), Pending: on(1), Started: !on(1), Finished: on(2), RunsToCompletion: on(3),
			Grace: time.Duration(grace) * time.Second, Arrived: time.Unix(int64(created), 0).UTC(),
		}
		if on(4) {
			sent.Deadline = sent.Arrived.Add(sent.Grace)
		}
		body, err := json.Marshal(encodePod(sent))
		if err != nil {
			t.Fatal(err)
		}
		var received resolvedPod
		if err := json.Unmarshal(body, &received); err != nil || !reflect.DeepEqual(received.decode(), sent) {
			t.Errorf("%s gave %+v, %v; want %+v", body, received.decode(), err, sent)
		}
	})
}
