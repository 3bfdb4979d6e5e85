package kcmenv_test

import (
	"encoding/base64"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func TestCollectorsActionsAreLogged(t *testing.T) {
	_, c, ns := stock.use(t)
	family := func(name string, others ...client.Object) client.Object {
		owner := c.Add(kit.Custom("Widget", ns, name))
		c.Add(kit.ConfigMap(ns, name+"-child"), append(others, owner)...)
		c.Add(kit.Custom("Widget", ns, name+"-custom"), append(others, owner)...)
		c.Cascade(ns)
		return owner
	}
	want := func(verb, object string, reason ...string) {
		t.Helper()
		logged.AwaitLine(t, append(reason, "garbage collector: "+verb, " "+ns+"/"+object+`"`)...)
	}

	fixture := kit.ConfigMap(ns, "fixture")
	fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "invented", UID: "1234"}}
	c.Add(fixture)
	want("deleted", "fixture", "owner Secret invented (UID 1234) does not exist")

	owner := family("foreground")
	c.Remove(owner, foreground)
	want("deleted", "foreground-child", string(owner.GetUID()), "is being deleted in the foreground")
	want("finalizer removed", "foreground", "foregroundDeletion", "no blocking dependent")

	owner = family("orphan")
	c.Remove(owner, orphan)
	want("owner reference removed", "orphan-child", string(owner.GetUID()), "orphan policy")
	want("owner reference removed", "orphan-custom", "orphan policy")
	want("finalizer removed", "orphan", "are orphaned")

	owner = family("shared", c.Add(kit.ConfigMap(ns, "other")))
	c.Remove(owner)
	for _, child := range []string{"shared-child", "shared-custom"} {
		want("owner reference removed", child, string(owner.GetUID()), "another owner remains")
	}
}

func TestLargeCascadeIsLoggedInPartAndExportedWhole(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	var children []client.Object
	for i := range 150 {
		children = append(children, c.Add(kit.ConfigMap(ns, fmt.Sprint("child-", i)), owner))
	}
	c.Remove(owner)
	kit.Must(t, env.WaitForDeletion(t.Context(), children...))
	dir := t.TempDir()
	kit.Eventually(t, func() error {
		kit.Must(t, env.ExportLogs(dir))
		got := strings.Count(kit.ReadFile(t, filepath.Join(dir, "actions.log")), string(owner.GetUID()))
		return kit.Unless(got == len(children), "the exported record has %d of the deletions", got)
	})
	if got := len(logged.Lines(string(owner.GetUID()))); got != 100 {
		t.Errorf("%d of the deletions were logged, want 100", got)
	}
	logged.AwaitLine(t, "more actions were not logged")
}

func TestExportLogsLeavesOutSecrets(t *testing.T) {
	t.Parallel()
	const password = "hunter2-hunter2"
	var raw kit.Buffer
	env := &kcmenv.Environment{ControllerManager: kcmenv.ControllerManager{Err: &raw}}
	kit.WantError(t, env.ExportLogs(t.TempDir()), "not running")
	// At this verbosity the collector logs the bodies that it reads.
	env.ControllerManager.Configure().Set("v", "9")
	c := start(t, env)
	owner := c.Add(kit.ConfigMap("default", "owner"))
	secret := &corev1.Secret{ObjectMeta: kit.Meta("default", "login"), StringData: map[string]string{"password": password}}
	secret.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: password}
	c.Add(secret, owner)
	c.Remove(owner)
	c.AwaitGone(secret)
	c.Remove(c.Add(kit.Held(kit.ConfigMap("default", "stuck"))))
	logged.AwaitLine(t, "secrets default/login")
	// A protobuf body is logged as a hex dump, which breaks a word at any point.
	kit.Eventually(t, func() error {
		return kit.Unless(strings.Contains(raw.String(), "hunter2"), "the log never held the password, so its absence shows nothing")
	})

	dir := filepath.Join(t.TempDir(), "new", "folder")
	kit.Must(t, env.ExportLogs(dir))
	want := []string{"actions.log", "etcd.log", "kube-apiserver.log", "kube-controller-manager-gc.log", "kube-controller-manager.log", "terminating.txt"}
	if got := kit.Entries(t, dir); !slices.Equal(got, want) {
		t.Fatalf("got the files %v, want %v", got, want)
	}
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), "secrets default/login: deleted")
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "terminating.txt")), "ConfigMap default/stuck", kit.Finalizer)
	for _, name := range want {
		content := kit.ReadFile(t, filepath.Join(dir, name))
		for _, leak := range []string{"hunter2", base64.StdEncoding.EncodeToString([]byte(password)), "PRIVATE KEY", "client-key-data"} {
			if content == "" || strings.Contains(content, leak) {
				t.Errorf("%s is empty or holds %q", name, leak)
			}
		}
	}
}
