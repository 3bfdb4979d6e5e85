//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

var guestsAccount = types.NamespacedName{Namespace: "default", Name: "guest"}

const guestsGrants = `
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: guest}, rules: [{apiGroups: [""], resources: [secrets], verbs: [list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: guest}, roleRef: {kind: ClusterRole, name: guest}, subjects: [{kind: ServiceAccount, name: guest}]}`

// leaveTraces has kcmenv do for a guest all that could outlast it. The guest has installed webhooks.
func leaveTraces(ctx context.Context, env *kcmenv.Environment, grants string) error {
	_, err := env.ServiceAccountConfig(ctx, guestsAccount, grants)
	return errors.Join(err,
		env.SetPodState(ctx, kit.Namespace("default"), kcmenv.PodUnready),
		env.SetNodeReady(ctx, "node-1", false), env.SetNodeReady(ctx, "node-2", false),
		env.ControllerManager.PauseGC())
}

func traces() (*admissionv1.MutatingWebhookConfiguration, *rbacv1.ClusterRoleBinding) {
	return &admissionv1.MutatingWebhookConfiguration{ObjectMeta: kit.Meta("", "of-a-guest")}, &rbacv1.ClusterRoleBinding{ObjectMeta: kit.Meta("", "guest")}
}

// wantNoTraces acts as the next run.
func wantNoTraces(t *testing.T, host upped) {
	env := &kcmenv.Environment{}
	c, _ := attachTo(t, host.config, env)
	c.AwaitGone(traces())
	c.Cascade("default")
	pod := c.Add(kit.Pod("default", "of-the-next-run"))
	kit.Must(t, env.WaitForReady(t.Context(), pod, &corev1.Node{ObjectMeta: kit.Meta("", "node-1")}, &corev1.Node{ObjectMeta: kit.Meta("", "node-2")}))
	kit.Must(t, env.DeleteAndWait(t.Context(), pod))
}

func attachedAndStopped(t *testing.T, host upped) {
	env := withWebhooks("of-a-guest")
	c, _ := attachTo(t, host.config, env)
	kit.Must(t, leaveTraces(t.Context(), env, kit.WriteFile(t, filepath.Join(t.TempDir(), "rbac.yaml"), guestsGrants)))
	c.WantPresent(traces())

	// A suite that came meanwhile must not bring them back.
	later := &kcmenv.Environment{}
	attachTo(t, host.config, later)
	kit.Must(t, env.Stop())
	c.WantGone(traces())
	kit.Must(t, later.Reset(t.Context()))
	c.WantGone(traces())
	wantNoTraces(t, host)
}

func attachedAndKilled(t *testing.T, host upped) {
	grants := kit.WriteFile(t, filepath.Join(t.TempDir(), "rbac.yaml"), guestsGrants)
	suite := kcmenvCall(t, []string{"KUBECONFIG=" + host.kubeconfig, "USE_EXISTING_CLUSTER=true", "TMPDIR=" + host.tmp}, asLauncher, attacher, grants).begin()
	suite.stdout.AwaitLine(t, "attached")
	kit.NewClient(t, host.config).WantPresent(traces())
	kit.Must(t, suite.Process.Kill())
	suite.status()
	wantNoTraces(t, host)
}

// suspend does as Ctrl-Z does.
func (u upped) suspend(t *testing.T) (wake func()) {
	kit.Must(t, u.Process.Signal(syscall.SIGSTOP))
	wake = func() { kit.Must(t, u.Process.Signal(syscall.SIGCONT)) }
	t.Cleanup(wake)
	return wake
}

func attachedToSuspended(t *testing.T, host upped) {
	env := &kcmenv.Environment{}
	c, _ := attachTo(t, host.config, env)
	made := c.Add(kit.ConfigMap("default", "made-before-the-suspension"))
	wake := host.suspend(t)
	var calls errgroup.Group
	for _, call := range []func() error{
		env.ControllerManager.PauseGC,
		func() error { return env.Reset(context.Background()) },
		func() error { return env.ControllerManager.ResumeGC(context.Background()) },
		func() error { return env.SetNodeReady(context.Background(), "node-1", false) },
	} {
		calls.Go(func() error {
			return kit.Lacks(fmt.Sprint(call()), `"kcmenv up"`, fmt.Sprint(host.Process.Pid), "suspended")
		})
	}
	why := shell(t, host.kubeconfig, "why ns/default").begin()
	_, err := (&kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: host.config}).Start()
	kit.WantError(t, err, "the kcmenv that runs the cluster", "suspended")
	why.succeeds()
	kit.WantText(t, why.stderr.String(), "treated as one that kcmenv did not start", "suspended")
	ended := make(chan error, 1)
	go func() { ended <- calls.Wait() }()
	select {
	case err := <-ended:
		kit.Must(t, err)
	case <-time.After(time.Minute):
		t.Fatal("a call has no limit")
	}

	// None of the calls that have failed is carried out now.
	wake()
	kit.Must(t, env.SetNodeReady(t.Context(), "node-2", true))
	c.Cascade("default")
	kit.Must(t, env.WaitForReady(t.Context(), &corev1.Node{ObjectMeta: kit.Meta("", "node-1")}))
	c.WantPresent(made)
}

func attachedWithOtherSettings(t *testing.T, host upped) {
	_, logged := attachTo(t, host.config, &kcmenv.Environment{Nodes: 2, ControllerManager: kcmenv.ControllerManager{Controllers: []string{"+job"}}})
	if warnings := logged.Lines("kcmenv: "); len(warnings) > 0 {
		t.Errorf("the cluster has all that was asked for, and yet: %q", warnings)
	}
	_, logged = attachTo(t, host.config, &kcmenv.Environment{FinishPodDeletion: true})
	kit.WantText(t, strings.Join(logged.Lines("kcmenv: "), "\n"), `"kcmenv up --finish-pod-deletion"`)

	env := withWebhooks("never-installed")
	env.UseExistingCluster, env.Config, env.Nodes = ptr.To(true), host.config, 3
	env.ControllerManager.Controllers = []string{"+resourcequota"}
	_, err := env.Start()
	kit.Must(t, env.Stop())
	kit.WantError(t, err, "has 2 simulated nodes", `"kcmenv up --nodes 3 --controllers +resourcequota"`)
}
