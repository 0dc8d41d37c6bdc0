// Package uninstall stops the agents while they still have their rights, so that each can end its work and say what it leaves.
package uninstall

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/fusewatch/fusewatch/pkg/internal/hold"
	"github.com/fusewatch/fusewatch/pkg/internal/report"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// The wait for the agents ends once none has stopped for stopTime, which is above their grace period, or after longestWait.
const stopTime, longestWait, pollPause = 15 * time.Second, 90 * time.Second, time.Second

// Left is what stays on one node.
type Left struct {
	Node  string
	Items []string
}

// StopAgents deletes their DaemonSet, and returns what they leave.
func StopAgents(ctx context.Context, client rest.Interface, fleet hold.Fleet) ([]Left, error) {
	earlier, err := farewells(ctx, client)
	if err != nil {
		return nil, err
	}
	atFirst, err := listAgents(ctx, client, fleet)
	if err != nil {
		return nil, err
	}
	err = client.Delete().AbsPath("/apis/apps/v1").Namespace(fleet.Namespace).Resource("daemonsets").Name(fleet.Name).
		SetHeader("Accept", runtime.ContentTypeJSON).Do(ctx).Error()
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("delete the agents' DaemonSet: %w", err)
	}
	remaining := atFirst
	for began, progress := time.Now(), time.Now(); len(remaining) > 0 && time.Since(progress) < stopTime && time.Since(began) < longestWait; {
		wake.Sleep(ctx, pollPause)
		now, err := listAgents(ctx, client, fleet)
		if err != nil {
			return nil, err
		}
		if len(now) < len(remaining) {
			progress = time.Now()
		}
		remaining = now
	}
	events, err := farewells(ctx, client)
	items := map[string][]string{}
	for _, agent := range slices.Concat(remaining, slices.DeleteFunc(atFirst, isRunning)) {
		items[agent.Spec.NodeName] = []string{"Its agent was not running, or has not stopped in time, so that is not known."}
	}
	for name, event := range events {
		if _, old := earlier[name]; !old {
			items[event.InvolvedObject.Name] = strings.Split(event.Message, report.LeftItem)[1:]
		}
	}
	var all []Left
	for _, node := range slices.Sorted(maps.Keys(items)) {
		all = append(all, Left{node, items[node]})
	}
	return all, err
}

func isRunning(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Running != nil })
}

func listAgents(ctx context.Context, client rest.Interface, fleet hold.Fleet) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := client.Get().Namespace(fleet.Namespace).Resource("pods").Param("labelSelector", "app.kubernetes.io/name=fusewatch").Param("resourceVersion", "0").Do(ctx).Into(&list)
	if err != nil {
		return nil, fmt.Errorf("list the agents' pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(&pod)
		return owner == nil || owner.Kind != "DaemonSet" || owner.Name != fleet.Name
	}), nil
}

// farewells returns the Events in which agents have said what they leave, by name.
func farewells(ctx context.Context, client rest.Interface) (map[string]corev1.Event, error) {
	var list corev1.EventList
	err := client.Get().Namespace(metav1.NamespaceDefault).Resource("events").Param("fieldSelector", "source=fusewatch,reason="+string(report.LeftBehind)).Do(ctx).Into(&list)
	if err != nil {
		return nil, fmt.Errorf("list the Nodes' Events: %w", err)
	}
	byName := map[string]corev1.Event{}
	for _, event := range list.Items {
		byName[event.Name] = event
	}
	return byName, nil
}
