package kcmenv_test

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestAnUnwritableArtifactsFolderOnlyWarns(t *testing.T) {
	blocked := kit.WriteFile(t, filepath.Join(t.TempDir(), "a-file"), "")
	stock.client(t)
	t.Setenv("ARTIFACTS", blocked)
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: stock.env.Config}
	start(t, env)
	kit.WantError(t, env.ExportLogs(blocked), blocked)
	kit.Must(t, env.Stop())
	logged.AwaitLine(t, "the logs were not exported", blocked)
}

// startRecorded uses a running cluster as an existing one, and records each request that kcmenv makes.
func startRecorded(t *testing.T, cluster *rest.Config) (*kcmenv.Environment, *kit.Buffer) {
	t.Helper()
	requests, config := &kit.Buffer{}, rest.CopyConfig(cluster)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return kube.RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
			fmt.Fprintln(requests, r.Method, r.URL.Path+"?"+r.URL.RawQuery)
			return next.RoundTrip(r)
		})
	})
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: config}
	start(t, env)
	return env, requests
}

func TestExportFromAnExistingClusterKeepsToWhatWasAskedAbout(t *testing.T) {
	c, artifacts := stock.client(t), t.TempDir()
	t.Setenv("ARTIFACTS", artifacts)
	ns := kcmtest.Namespace(t, stock.env)
	theirs, theirOwner := c.Add(kit.Held(kit.ConfigMap(ns, "other-teams"))), c.Add(kit.Held(kit.ConfigMap(ns, "shared-owner")))
	ours := c.Add(kit.ConfigMap(ns, "ours"), theirOwner)
	stuck := c.Add(kit.Held(kit.ConfigMap(ns, "ours-stuck")))
	for _, object := range []client.Object{theirs, theirOwner, stuck} {
		c.Remove(object)
		defer c.Release(object)
	}

	env, requests := startRecorded(t, stock.env.Config)
	wantStuck(t, env, ours, "shared-owner still exists, and is terminating")
	wantStuck(t, env, stuck, kit.Finalizer)
	// Explaining a CRD lists its own kind, and no other.
	crd := c.Add(kit.CRD("Exported"))
	instance := c.Add(kit.Held(kit.Custom("Exported", ns, "instance")))
	defer c.Release(instance)
	c.Remove(crd)
	c.AwaitTerminating(instance)
	wantStuck(t, env, crd, "until all its objects are gone", "/instance: finalizer")
	kit.Must(t, env.Stop())

	exported := kit.ReadFile(t, filepath.Join(artifacts, kit.Entries(t, artifacts)[0], "terminating.txt"))
	if kit.WantText(t, exported, "/ours-stuck", kit.Finalizer); strings.Contains(exported, "other-teams") {
		t.Errorf("another team's object is exported:\n%s", exported)
	}
	probes := requests.Lines("dryRun")
	if len(probes) == 0 || len(probes) != len(requests.Lines("dryRun", "/ours-stuck?"))+len(requests.Lines("dryRun", "/"+crd.GetName()+"?")) || len(requests.Lines("secrets")) > 0 {
		t.Errorf("want dry runs of the object that was named, no others, and no Secrets, but got:\n%s", requests)
	}
}

func TestUsersTextStaysText(t *testing.T) {
	env, c, ns := stock.use(t)
	name := ns + "\x1b[31m\nforged: line"
	role := c.Add(kit.Held(&rbacv1.ClusterRole{ObjectMeta: kit.Meta("", name)}))
	child := c.Add(kit.ConfigMap(ns, "child"), role)
	stray := kit.ConfigMap(ns, "stray")
	stray.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: name, Name: name, UID: "\a"}}
	c.Add(stray)
	c.Remove(role)
	explanation := fmt.Sprint(env.WaitForDeletion(kit.Within(t, 100*time.Millisecond), role, child, stray))
	dir := t.TempDir()
	kit.Must(t, env.ExportLogs(dir))
	terminating := kit.ReadFile(t, filepath.Join(dir, "terminating.txt"))
	c.Release(role)
	logged.AwaitLine(t, "garbage collector: deleted", ns+"/child")
	kit.Must(t, env.ExportLogs(dir))

	for what, text := range map[string]string{
		"the explanation": explanation, "terminating.txt": terminating, "actions.log": kit.ReadFile(t, filepath.Join(dir, "actions.log")),
		"a denial":          kcmenv.Denial{User: name, Verb: name, Group: name, Resource: name, Subresource: name, Namespace: name, Name: name}.String(),
		"a denial of a URL": kcmenv.Denial{User: name, Verb: name, Resource: "/" + name}.String(),
	} {
		if !strings.Contains(text, strconv.Quote(name)) || strings.ContainsAny(text, "\x1b\a") || strings.Contains(text, "\nforged") {
			t.Errorf("%s does not quote the name: %q", what, text)
		}
	}
}

func TestOnlyTheFirstToDeleteHearsThatItDid(t *testing.T) {
	env, c, ns := stock.use(t)
	own, err := kube.NewClient(env.Config)
	kit.Must(t, err)
	defer own.Close()
	for name, test := range map[string]struct {
		object    *corev1.ConfigMap
		meanwhile func(client.Object)
		want      bool
	}{
		"untouched": {kit.ConfigMap(ns, "untouched"), func(client.Object) {}, true},
		"changed":   {kit.Held(kit.ConfigMap(ns, "changed")), c.Release, true},
		"gone":      {kit.ConfigMap(ns, "gone"), func(o client.Object) { c.Remove(o) }, false},
		"going":     {kit.Held(kit.ConfigMap(ns, "going")), func(o client.Object) { c.Remove(o) }, false},
	} {
		c.Add(test.object)
		listed := kube.Object{Kind: kube.Core("ConfigMap", true), ObjectMeta: *test.object.ObjectMeta.DeepCopy()}
		test.meanwhile(test.object)
		if deleted, err := own.DeleteFirst(t.Context(), listed, metav1.DeleteOptions{}); err != nil || deleted != test.want {
			t.Errorf("%s: got %t, %v", name, deleted, err)
		}
	}
	c.Release(kit.ConfigMap(ns, "going"))
}
