//go:build rig

package node

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/fusewatch/fusewatch/test/rig"
)

// operator follows the next steps of an agent that has the chart's configuration and rights.
type operator struct {
	*member
	release, namespace string
	// folder is the working directory, on the operator's machine and on the node.
	folder string
	pasted *rig.Log[string]
}

// install takes the chart's config value.
func (o *operator) install(config string) {
	o.t.Helper()
	fleet := rig.NewFleet(o.t, api, 1)
	o.release, o.namespace, o.folder = rig.Unique("fusewatch"), fleet.Namespace, rig.TempDir(o.t)
	rig.Write(o.t, o.folder+"/values.yaml", "admissionPolicy: {enabled: false}\nconfig: {"+config+"}")
	api.Paste(o.t, o.folder, "helm -n "+o.namespace+" install "+o.release+" deploy/chart -f values.yaml")
	self := rig.Create(o.t, api, rig.In(o.namespace, "pods"), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "self", Labels: map[string]string{"app.kubernetes.io/instance": o.release}},
		Spec:       corev1.PodSpec{NodeName: o.Name, ServiceAccountName: o.release, Containers: []corev1.Container{{Name: "agent", Image: "agent"}}},
	})
	o.address, o.flags = rig.FreeAddress(), []string{"--agent-namespace", fleet.Namespace, "-l", fleet.Selector()}
	fleet.Join(o.Name)
	fleet.AddAgentPod(o.Name, o.address)
	kubeconfig := rig.WriteKubeconfig(o.t, api.Host, o.Kubectl(o.t, "-n", o.namespace, "create", "token", o.release))
	o.agent = o.StartAgentAs(self, kubeconfig, o.mountConfig(), "--scan-interval=500ms", "--status-address", o.address)
}

// mountConfig does kubelet's work for the chart's ConfigMap, and returns the flag for the file.
func (o *operator) mountConfig() string {
	return o.configFlag(rig.Get[corev1.ConfigMap](o.t, api, rig.In(o.namespace, "configmaps/"+o.release)).Data["config.yaml"])
}

// steps waits until a pod has a reason, and needs a person.
func (o *operator) steps(pod *corev1.Pod, reason string) []rig.Step {
	o.t.Helper()
	o.agent.AwaitMetric(1, "fusewatch_ready")
	rig.Eventually(o.t, "a pod to need a person", func() bool { return o.agent.Metric("fusewatch_pods_needing_person") > 0 })
	var row rig.StatusPod
	rig.Eventually(o.t, "the reason "+reason, func() bool {
		row = o.status().Pod(pod.Name)
		return row.Reason == reason && row.NeedsPerson
	})
	o.t.Logf("%s: %+v", reason, row.NextSteps)
	return row.NextSteps
}

// paste returns the output of a step's commands.
func (o *operator) paste(step rig.Step) (output string) {
	o.t.Helper()
	for _, command := range []string{step.OnNode, step.Command} {
		if command != "" {
			output += api.Paste(o.t, o.folder, command)
			o.pasted.Add(command)
		}
	}
	if strings.HasPrefix(step.Command, "helm ") {
		o.mountConfig()
	}
	return output
}

// takeFirst pastes a pod's first next step.
func (o *operator) takeFirst(pod *corev1.Pod, reason string) string {
	o.t.Helper()
	return o.paste(o.steps(pod, reason)[0])
}

// take pastes the step whose command has some text.
func (o *operator) take(pod *corev1.Pod, reason, text string) string {
	o.t.Helper()
	steps := o.steps(pod, reason)
	i := slices.IndexFunc(steps, func(step rig.Step) bool { return strings.Contains(step.OnNode+step.Command, text) })
	if i < 0 {
		o.t.Fatalf("no step has %q", text)
	}
	return o.paste(steps[i])
}

func (o *operator) wantPacked(pod *corev1.Pod, name string) {
	o.t.Helper()
	contains(o.t, api.Paste(o.t, o.folder, "tar -tf "+pod.Name+"-*.tar"), name)
}

// wantEachCommandPasted compares with the manual, which is generated from the agent's table.
func wantEachCommandPasted(t *testing.T, pasted []string) {
	t.Helper()
	templates := regexp.MustCompile("`((?:kubectl|helm|fusewatch status|umount|mount|grep|\\(set) [^`]+)`").FindAllStringSubmatch(rig.Read(t, rig.Source("docs/reasons.md")), -1)
	for _, template := range templates {
		pattern := regexp.MustCompile("^" + regexp.MustCompile(`<[a-z-]+>`).ReplaceAllString(regexp.QuoteMeta(template[1]), ".+") + "$")
		// Reading a log takes a kubelet, so the kind tier pastes that command.
		if !slices.ContainsFunc(pasted, pattern.MatchString) && !strings.Contains(template[1], " logs ") {
			t.Errorf("no test has run %s", template[1])
		}
	}
	if len(templates) == 0 {
		t.Error("the manual has no commands")
	}
}
