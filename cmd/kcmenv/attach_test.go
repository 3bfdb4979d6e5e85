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

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/config"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// An upped is a running "kcmenv up".
type upped struct {
	*call
	tmp, kubeconfig string
	config          *rest.Config
}

func up(t *testing.T, flags ...string) upped {
	u := upped{tmp: t.TempDir(), kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	u.call = kcmenvCall(t, []string{"TMPDIR=" + u.tmp}, append([]string{"up", "--kubeconfig", u.kubeconfig}, flags...)...).begin()
	u.stdout.AwaitLine(t, "export")
	var err error
	u.config, err = clientcmd.BuildConfigFromFlags("", u.kubeconfig)
	kit.Must(t, err)
	t.Cleanup(func() {
		if u.ProcessState == nil {
			kit.Must(t, u.Process.Signal(syscall.SIGTERM))
			u.succeeds()
		}
	})
	return u
}

// attachTo starts env on an existing cluster, and returns what it logs and warns of.
func attachTo(t *testing.T, server *rest.Config, env *kcmenv.Environment) (kit.Client, *kit.Buffer) {
	t.Helper()
	logged := &kit.Buffer{}
	env.UseExistingCluster, env.Config = ptr.To(true), server
	access.SetExtras(env, config.Extras{Logger: logged.Logger()})
	return kit.NewClient(t, kcmtest.Start(t, env)), logged
}

// A failing is a test that has failed, and keeps what it is told.
type failing struct {
	*testing.T
	told *kit.Buffer
}

func (failing) Failed() bool                      { return true }
func (f failing) Logf(format string, args ...any) { fmt.Fprintf(f.told, format+"\n", args...) }

// refusingWebhook is never served, and so refuses every new Secret.
func refusingWebhook(name string) ([]*admissionv1.ValidatingWebhookConfiguration, []*admissionv1.MutatingWebhookConfiguration) {
	service := admissionv1.WebhookClientConfig{Service: &admissionv1.ServiceReference{Namespace: "system", Name: "webhook", Path: ptr.To("admit")}}
	rules := []admissionv1.RuleWithOperations{{
		Operations: []admissionv1.OperationType{admissionv1.Create},
		Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"secrets"}},
	}}
	none, versions := ptr.To(admissionv1.SideEffectClassNone), []string{"v1"}
	validating := &admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", name), Webhooks: []admissionv1.ValidatingWebhook{
		{Name: "refuse.example.com", ClientConfig: service, Rules: rules, SideEffects: none, AdmissionReviewVersions: versions},
	}}
	mutating := &admissionv1.MutatingWebhookConfiguration{ObjectMeta: kit.Meta("", name), Webhooks: []admissionv1.MutatingWebhook{
		{Name: "refuse.example.com", ClientConfig: service, Rules: rules, SideEffects: none, AdmissionReviewVersions: versions},
	}}
	return []*admissionv1.ValidatingWebhookConfiguration{validating}, []*admissionv1.MutatingWebhookConfiguration{mutating}
}

func withWebhooks(name string) *kcmenv.Environment {
	env := &kcmenv.Environment{}
	env.WebhookInstallOptions.ValidatingWebhooks, env.WebhookInstallOptions.MutatingWebhooks = refusingWebhook(name)
	return env
}

func TestAttaching(t *testing.T) {
	t.Parallel()
	host := up(t, "--nodes", "2", "--fast-namespace-deletion", "--crds", crdFile(t, "Widget"),
		"--apiserver-flag", "service-cluster-ip-range="+serviceRange, "--apiserver-flag", "--feature-gates=APIResponseCompression=false")
	for name, test := range map[string]func(*testing.T, upped){
		"namespaces": attachedNamespaces, "reports": attachedReports, "denials": attachedDenials, "pausing": attachedPausing,
		"steering": attachedSteering, "reset": attachedReset, "kept workloads": attachedAfterWorkloads, "failed reset": attachedAfterAFailedReset,
		"webhooks": attachedWebhooks, "settling": attachedSettling, "other settings": attachedWithOtherSettings,
		"stopped suite": attachedAndStopped, "killed suite": attachedAndKilled, "suspended host": attachedToSuspended,
		"server flags": attachedWithServerFlags,
	} {
		t.Run(name, func(t *testing.T) { test(t, host) })
	}
	t.Run("gaps in the audit log", func(t *testing.T) { attachedAcrossGaps(t, host) })

	env := withWebhooks("outlived")
	_, logged := attachTo(t, host.config, env)
	for pid := range kit.Processes(t, host.tmp, "namespace-controller") {
		kit.Must(t, syscall.Kill(pid, syscall.SIGKILL))
	}
	logged.AwaitLine(t, "kcmenv up reports", "kube-controller-manager has died")
	kit.Must(t, host.Process.Kill())
	host.status()
	kit.WantError(t, env.ControllerManager.PauseGC(), "has ended; start it again")
	kit.Eventually(t, func() error { return kit.Leftovers(t, host.tmp) })
}

const serviceRange = "10.77.0.0/16"

func attachedWithServerFlags(t *testing.T, host upped) {
	env := &kcmenv.Environment{}
	env.ControlPlane.GetAPIServer().Configure().Set("service-cluster-ip-range", serviceRange).Append("feature-gates", "APIResponseCompression=false", "Other=true")
	c, logged := attachTo(t, host.config, env)
	kit.WantText(t, logged.String(), "lacks flags that this suite sets", `"kcmenv up --apiserver-flag 'feature-gates+=Other=true'"`)
	service := &corev1.Service{}
	kit.Must(t, c.Get(t.Context(), types.NamespacedName{Namespace: "default", Name: "kubernetes"}, service))
	kit.WantText(t, service.Spec.ClusterIP, "10.77.0.1")
	if len(kit.Processes(t, host.tmp, "garbage-collector-controller", "--feature-gates=APIResponseCompression=false")) != 1 {
		t.Error("the garbage collector lacks the API server's feature gate")
	}
}

func attachedNamespaces(t *testing.T, host upped) {
	// The address is spelled differently from the host's.
	server := rest.CopyConfig(host.config)
	server.Host = strings.Replace(server.Host, "127.0.0.1", "localhost", 1)
	env := &kcmenv.Environment{}
	c, logged := attachTo(t, server, env)
	var ns string
	t.Run("test", func(t *testing.T) {
		ns = kcmtest.Namespace(t, env)
		c.Add(kit.BoundPod(ns, "bound"))
		owner := c.Add(kit.ConfigMap(ns, "owner"))
		c.Add(kit.ConfigMap(ns, "child"), owner)
		kit.Must(t, env.DeleteAndWait(t.Context(), owner))
		kit.WantText(t, logged.String(), "garbage collector: deleted", ns+"/child")
		c.WantGone(kit.ConfigMap(ns, "child"))
		kit.WantText(t, logged.String(), "NotFound, because the garbage collector")
	})
	c.WantGone(kit.Namespace(ns))
	logs := t.TempDir()
	kit.Must(t, env.ExportLogs(logs))
	kit.WantText(t, kit.ReadFile(t, filepath.Join(logs, "actions.log")), "FinishPodDeletion: pods "+ns+"/bound", "FastNamespaceDeletion: namespaces "+ns)
	kit.WantText(t, kit.ReadFile(t, filepath.Join(logs, "kube-apiserver.log")), "Serving securely")
	host.stderr.AwaitLine(t, "kcmenv: garbage collector: deleted: configmaps "+ns+"/child: owner ConfigMap owner")
	host.stderr.AwaitLine(t, "FastNamespaceDeletion", "namespaces "+ns)
}

func attachedReports(t *testing.T, host upped) {
	env, other, told := &kcmenv.Environment{}, &kcmenv.Environment{}, &kit.Buffer{}
	c, _ := attachTo(t, host.config, env)
	attachTo(t, host.config, other)
	others := kcmtest.Namespace(t, other)
	t.Run("test", func(t *testing.T) {
		kcmtest.ReportOnFailure(failing{T: t, told: told}, env)
		for _, ns := range []string{"default", others} {
			invented := kit.ConfigMap(ns, "invented")
			invented.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: "00000000-0000-0000-0000-000000000000"}}
			c.AwaitGone(c.Add(invented))
		}
	})
	if kit.WantText(t, told.String(), "default/invented", "never existed"); strings.Contains(told.String(), others) {
		t.Errorf("the report has another suite's namespace:\n%s", told)
	}
}

func attachedDenials(t *testing.T, host upped) {
	for _, name := range []string{"first", "second"} {
		env := &kcmenv.Environment{}
		attachTo(t, host.config, env)
		account, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "default", Name: name})
		kit.Must(t, err)
		kit.WantError(t, kit.NewClient(t, account).List(t.Context(), &corev1.SecretList{}), "forbidden")
		denials, err := env.Denials()
		if kit.Must(t, err); len(denials) != 1 || denials[0].User != "system:serviceaccount:default:"+name {
			t.Errorf("got %v, want only the denial since this Start", denials)
		}
	}
}

func attachedPausing(t *testing.T, host upped) {
	env := &kcmenv.Environment{}
	c, _ := attachTo(t, host.config, env)
	for _, end := range []func() error{func() error { return env.ControllerManager.ResumeGC(t.Context()) }, env.Stop} {
		kit.Must(t, env.ControllerManager.PauseGC())
		owner := c.Add(kit.ConfigMap("default", "paused-owner"))
		child := c.Add(kit.ConfigMap("default", "paused-child"), owner)
		c.Remove(owner)
		kit.WantError(t, env.WaitForDeletion(kit.Within(t, 50*time.Millisecond), child), "is paused; call ResumeGC")
		kit.Must(t, end())
		c.AwaitGone(child)
	}
}

func attachedSteering(t *testing.T, host upped) {
	env := &kcmenv.Environment{}
	c, _ := attachTo(t, host.config, env)
	ns := kcmtest.Namespace(t, env)
	web := c.Add(kit.Deployment(ns, "web", 1))
	kit.Must(t, env.WaitForReady(t.Context(), web))
	kit.Must(t, env.SetPodState(t.Context(), web, kcmenv.PodCrashing))
	pod := c.PodsOf(web)[0]
	if waiting := pod.Status.ContainerStatuses[0].State.Waiting; waiting == nil || waiting.Reason != "CrashLoopBackOff" {
		t.Errorf("SetPodState returned with the status %v", pod.Status)
	}
	kit.WantError(t, env.SetPodState(t.Context(), &pod, kcmenv.PodPending), "Pending")
	err := env.SetPodState(kit.Within(t, time.Second), c.Add(kit.Deployment(ns, "empty", 0)), kcmenv.PodUnready)
	if kit.WantError(t, err, "it has no live pod"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v does not wrap the context's error", err)
	}
	kit.Must(t, env.SetNodeReady(t.Context(), "node-2", false))
	kit.WantError(t, env.WaitForReady(kit.Within(t, 50*time.Millisecond), &corev1.Node{ObjectMeta: kit.Meta("", "node-2")}), "Ready is ")
	kit.Must(t, env.SetNodeReady(t.Context(), "node-2", true))
	kit.WantError(t, env.SetNodeReady(t.Context(), "node-3", true), "no such node")
}

func attachedWebhooks(t *testing.T, host upped) {
	first, second := withWebhooks("shared-name"), withWebhooks("shared-name")
	first.CRDs, first.WebhookInstallOptions.IgnoreSchemeConvertible = []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Converted", "v1", "v2")}, true
	c, _ := attachTo(t, host.config, first)
	attachTo(t, host.config, second)
	validating, mutating := &admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", "shared-name")}, &admissionv1.MutatingWebhookConfiguration{ObjectMeta: kit.Meta("", "shared-name")}
	conversion := func() apiextensionsv1.ConversionStrategyType {
		crd := &apiextensionsv1.CustomResourceDefinition{ObjectMeta: kit.Meta("", first.CRDs[0].Name)}
		c.WantPresent(crd)
		return crd.Spec.Conversion.Strategy
	}
	installed := conversion()
	kit.Must(t, first.Stop())
	if left := conversion(); installed != apiextensionsv1.WebhookConverter || left != apiextensionsv1.NoneConverter {
		t.Errorf("the conversion was %s, and is %s after Stop", installed, left)
	}
	// The second suite has replaced the configurations, which are now its own.
	c.WantPresent(validating, mutating)
	kit.Must(t, second.Stop())
	c.WantGone(validating, mutating)
}
