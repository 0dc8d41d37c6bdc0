// Package uninstall stops the agents while they still have their rights, so that each can end its work and say what it leaves.
package uninstall

import (
	"cmp"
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
	"github.com/fusewatch/fusewatch/pkg/internal/status"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// The wait for the agents ends once none has stopped for stopTime, which is above their grace period, or after longestWait.
const stopTime, longestWait, pollPause = 15 * time.Second, 90 * time.Second, time.Second

// StopAgents deletes their DaemonSet, and returns lines that say what they leave. It fails only if it cannot stop them.
func StopAgents(ctx context.Context, client rest.Interface, fleet hold.Fleet) (lines []string, err error) {
	earlier, earlierErr := farewells(ctx, client, fleet)
	agents, err := listAgents(ctx, client, fleet)
	if err != nil {
		return nil, err
	}
	err = client.Delete().AbsPath("/apis/apps/v1").Namespace(fleet.Namespace).Resource("daemonsets").Name(fleet.Name).
		SetHeader("Accept", runtime.ContentTypeJSON).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		// An earlier attempt may have stopped them.
		lines, earlier = append(lines, fmt.Sprintf("There is no DaemonSet %s/%s.", fleet.Namespace, fleet.Name)), nil
	} else if err != nil {
		return nil, fmt.Errorf("delete the agents' DaemonSet: %w", err)
	}
	silent := append(awaitStop(ctx, client, fleet, agents), slices.DeleteFunc(slices.Clone(agents), isRunning)...)
	events, laterErr := farewells(ctx, client, fleet)
	events = slices.DeleteFunc(events, func(event corev1.Event) bool {
		return slices.ContainsFunc(earlier, func(old corev1.Event) bool { return old.Name == event.Name })
	})
	return append(lines, describe(silent, events, cmp.Or(earlierErr, laterErr))...), nil
}

func describe(silent []corev1.Pod, events []corev1.Event, unread error) (lines []string) {
	if unread != nil {
		return []string{"What the agents leave is not known: " + unread.Error()}
	}
	items := map[string][]string{}
	for _, agent := range silent {
		items[agent.Spec.NodeName] = []string{"Its agent was not running, or has not stopped in time, so that is not known."}
	}
	for _, event := range events {
		items[event.Source.Host] = strings.Split(event.Message, report.LeftItem)[1:]
	}
	if len(items) == 0 {
		return []string{"No agent has reported a plug, a seal or files that were set aside."}
	}
	for _, node := range slices.Sorted(maps.Keys(items)) {
		lines = append(lines, "Left on node "+node+":")
		for _, item := range items[node] {
			lines = append(lines, "  "+item)
		}
	}
	return lines
}

// awaitStop returns the agents that remain.
func awaitStop(ctx context.Context, client rest.Interface, fleet hold.Fleet, agents []corev1.Pod) []corev1.Pod {
	for began, progress := time.Now(), time.Now(); len(agents) > 0 && ctx.Err() == nil && time.Since(progress) < stopTime && time.Since(began) < longestWait; {
		wake.Sleep(ctx, pollPause)
		if now, err := listAgents(ctx, client, fleet); err == nil && len(now) < len(agents) {
			agents, progress = now, time.Now()
		}
	}
	return slices.Clip(agents)
}

func isRunning(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(s corev1.ContainerStatus) bool { return s.State.Running != nil })
}

func listAgents(ctx context.Context, client rest.Interface, fleet hold.Fleet) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := client.Get().Namespace(fleet.Namespace).Resource("pods").Param("labelSelector", status.AgentLabel).Param("resourceVersion", "0").Do(ctx).Into(&list)
	if err != nil {
		return nil, fmt.Errorf("list the agents' pods: %w", err)
	}
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(&pod)
		return owner == nil || owner.Kind != "DaemonSet" || owner.Name != fleet.Name
	}), nil
}

// farewells returns the Events in which agents have said what they leave. Their names put the latest last.
func farewells(ctx context.Context, client rest.Interface, fleet hold.Fleet) ([]corev1.Event, error) {
	var list corev1.EventList
	err := client.Get().Namespace(fleet.Namespace).Resource("events").Param("fieldSelector", "source=fusewatch,reason="+string(report.LeftBehind)).Do(ctx).Into(&list)
	if err != nil {
		return nil, fmt.Errorf("list the agents' Events: %w", err)
	}
	return list.Items, nil
}
