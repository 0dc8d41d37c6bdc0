package drill

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/pods"
	"github.com/fusewatch/fusewatch/pkg/internal/witness"
)

// testimony is what a round's current pod has said so far.
type testimony struct {
	pod    corev1.Pod // zero while there is none
	proofs []witness.Line
	// complaint is why the volume has not worked since the last proof.
	complaint string
}

func (d *drill) hear(ctx context.Context, set object) (t testimony, err error) {
	var list corev1.PodList
	if err := d.client.Get().Namespace(d.Namespace).Resource("pods").Param("labelSelector", roundLabel+"="+set.name).Do(ctx).Into(&list); err != nil {
		return t, fmt.Errorf("list the drill's pods: %w", err)
	}
	i := slices.IndexFunc(list.Items, func(pod corev1.Pod) bool { return pod.DeletionTimestamp == nil })
	if i < 0 {
		return t, nil
	}
	if t.pod = list.Items[i]; t.pod.Status.Phase != corev1.PodRunning {
		return t, nil
	}
	log, err := d.client.Get().Namespace(d.Namespace).Resource("pods").Name(t.pod.Name).SubResource("log").Param("container", "witness").DoRaw(ctx)
	if err != nil {
		return t, fmt.Errorf("read the log of pod %s: %w", t.pod.Name, err)
	}
	for text := range bytes.Lines(log) {
		var line witness.Line
		if json.Unmarshal(text, &line) != nil {
			line.Error = string(bytes.TrimSpace(text))
		}
		if t.complaint = line.Error; line.Error == "" {
			t.proofs = append(t.proofs, line)
		}
	}
	return t, nil
}

// awaitWorking returns once a round's first pod has used the volume.
func (d *drill) awaitWorking(ctx context.Context, set object) (t testimony, err error) {
	err = d.poll(ctx, func(ctx context.Context) (done bool, err error) {
		if t, err = d.hear(ctx, set); t.complaint == witness.ErrNotFUSE.Error() {
			return true, witness.ErrNotFUSE
		}
		// The log of a container that is starting again is a bad request.
		return len(t.proofs) > 0 || pods.Refused(err) && !apierrors.IsBadRequest(err), err
	})
	if errors.Is(err, errTimeout) {
		return t, fmt.Errorf("the drill's pod has not written to the volume: %w%s", err, d.whyNotWorking(ctx, t))
	}
	return t, err
}

// whyNotWorking is empty, or begins with a semicolon.
func (d *drill) whyNotWorking(ctx context.Context, t testimony) string {
	if t.complaint != "" {
		return "; it says " + fault.Quote(t.complaint)
	}
	var last corev1.Event
	for _, name := range []string{t.pod.Name, d.Claim} {
		var events corev1.EventList
		_ = d.client.Get().Namespace(d.Namespace).Resource("events").Param("fieldSelector", "type=Warning,involvedObject.name="+name).Timeout(requestTimeout).Do(ctx).Into(&events)
		for _, event := range events.Items {
			if name != "" && !event.LastTimestamp.Before(&last.LastTimestamp) {
				last = event
			}
		}
	}
	if last.Message == "" {
		return ""
	}
	return "; the last warning is " + fault.Quote(last.Message)
}
