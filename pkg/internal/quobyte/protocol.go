package quobyte

import (
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

type request struct {
	StaleMounts []staleMount `json:"staleMounts"`
	Node        string       `json:"nodeName"`
	Driver      string       `json:"csiDriverName"`
}

type staleMount struct {
	Pod     fault.PodUID `json:"podUid"`
	Volumes []string     `json:"pvNames"`
}

type response struct {
	Pods []resolvedPod `json:"pods"`
}

type resolvedPod struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	UID       string `json:"uid"`
	// Details is absent from the answers of the pod killer's own cache.
	Details *details `json:"fusewatch,omitempty"`
}

type details struct {
	Key              fault.PodUID `json:"podUid"`
	Owner            owner        `json:"owner,omitzero"`
	Action           string       `json:"action,omitempty"`
	Static           bool         `json:"static,omitempty"`
	Pending          bool         `json:"pending,omitempty"`
	Finished         bool         `json:"finished,omitempty"`
	RunsToCompletion bool         `json:"runsToCompletion,omitempty"`
	GraceSeconds     int64        `json:"graceSeconds"`
	Created          time.Time    `json:"created"`
	Deleted          time.Time    `json:"deleted,omitzero"`
}

type owner struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
}

func encodePod(pod *policy.Pod) resolvedPod {
	return resolvedPod{pod.Name, pod.Namespace, pod.UID, &details{
		Key: pod.Key, Owner: owner(pod.Owner), Action: pod.Annotation,
		Static: pod.Static, Pending: pod.Pending, Finished: pod.Finished, RunsToCompletion: pod.RunsToCompletion,
		GraceSeconds: int64(pod.Grace / time.Second), Created: pod.Arrived, Deleted: pod.Deadline,
	}}
}

func (r resolvedPod) decode() *policy.Pod {
	pod := &policy.Pod{Namespace: r.Namespace, Name: r.Name, UID: r.UID, Key: fault.PodUID(r.UID)}
	d := r.Details
	if d == nil {
		// Nothing is known of the pod, so it goes as it would have under the
		// pod killer. Any grace above zero leaves the pod's own in force.
		pod.Annotation, pod.Grace = policy.AnnotationDelete, 30*time.Second
		return pod
	}
	pod.Key, pod.Owner, pod.Annotation = d.Key, policy.Owner(d.Owner), d.Action
	pod.Static, pod.Pending, pod.Finished, pod.RunsToCompletion = d.Static, d.Pending, d.Finished, d.RunsToCompletion
	pod.Started = !d.Pending
	pod.Grace, pod.Arrived, pod.Deadline = time.Duration(d.GraceSeconds)*time.Second, d.Created, d.Deleted
	return pod
}
