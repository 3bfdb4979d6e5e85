package secretcopy_test

import (
	"strings"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/kcmenv/envtest-kcm/examples/internal/suite"
	"github.com/kcmenv/envtest-kcm/examples/secretcopy"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// A world is a hub cluster that runs the operator, and two member clusters.
type world struct {
	kcmenv.Fleet
	hub client.Client
}

func newWorld(t *testing.T) world {
	ctrl.SetLogger(logr.Discard())
	w := world{Fleet: kcmenv.Fleet{
		"hub":  {CRDDirectoryPaths: []string{"config/crd"}, Scheme: suite.Scheme(t, secretcopy.AddToScheme), FastNamespaceDeletion: true},
		"east": {},
		// With a DataDir, west keeps its objects while it is down.
		"west": {ControlPlane: kcmenv.ControlPlane{Etcd: &kcmenv.Etcd{DataDir: t.TempDir()}}},
	}}
	suite.Must(t, w.Start(t.Context()))
	t.Cleanup(func() { suite.Must(t, w.Stop()) })
	w.hub = kcmtest.Client(t, w.Fleet["hub"])

	cfg, err := w.Fleet["hub"].ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: secretcopy.MembersNamespace, Name: "secretcopy"}, "config/rbac")
	suite.Must(t, err)
	w.register(t, "east")
	w.register(t, "west")
	kcmtest.Manager(t, w.Fleet["hub"], cfg, ctrl.Options{}, secretcopy.Setup)
	return w
}

func (w world) put(t *testing.T, namespace, name, key string, value []byte) {
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	_, err := controllerutil.CreateOrUpdate(t.Context(), w.hub, secret, func() error {
		secret.Data = map[string][]byte{key: value}
		return nil
	})
	suite.Must(t, err)
}

func (w world) register(t *testing.T, member string) {
	w.put(t, secretcopy.MembersNamespace, member, "kubeconfig", w.Fleet[member].KubeConfig)
}

// password returns what a member's copy holds, or "" if it has none.
func (w world) password(t *testing.T, member, name string) string {
	var secret corev1.Secret
	if err := kcmtest.Client(t, w.Fleet[member]).Get(t.Context(), client.ObjectKey{Namespace: "default", Name: name}, &secret); !apierrors.IsNotFound(err) {
		suite.Must(t, err)
	}
	return string(secret.Data["password"])
}

// share creates a Secret and a SecretCopy, and waits until both members have a copy.
func (w world) share(t *testing.T, name string) *secretcopy.SecretCopy {
	return w.shareIn(t, kcmtest.Namespace(t, w.Fleet["hub"]), name)
}

func (w world) shareIn(t *testing.T, namespace, name string) *secretcopy.SecretCopy {
	wanted := &secretcopy.SecretCopy{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec:       secretcopy.Spec{Members: []string{"east", "west"}, TargetNamespace: "default"},
	}
	w.put(t, wanted.Namespace, name, "password", []byte("first"))
	suite.Must(t, w.hub.Create(t.Context(), wanted))
	kcmtest.Settle(t, w.Fleet["hub"])
	w.wantStatus(t, wanted, "east", secretcopy.Copied)
	w.wantStatus(t, wanted, "west", secretcopy.Copied)
	w.wantPasswords(t, name, "first")
	return wanted
}

func (w world) wantStatus(t *testing.T, wanted *secretcopy.SecretCopy, member, want string) {
	t.Helper()
	suite.Must(t, w.hub.Get(t.Context(), client.ObjectKeyFromObject(wanted), wanted))
	if got := wanted.Status.Members[member]; !strings.Contains(got, want) {
		t.Errorf("the status of %s is %q, want %q", member, got, want)
	}
}

func (w world) wantPasswords(t *testing.T, name, want string) {
	t.Helper()
	if east, west := w.password(t, "east", name), w.password(t, "west", name); east != want || west != want {
		t.Errorf("the members have %q and %q, want %q", east, west, want)
	}
}

func TestSecretCopy(t *testing.T) {
	w := newWorld(t)
	hub := w.Fleet["hub"]

	t.Run("deleting the object cleans up the members", func(t *testing.T) {
		wanted := w.share(t, "by-object")
		suite.Must(t, hub.DeleteAndWait(t.Context(), wanted))
		w.wantPasswords(t, wanted.Name, "")
	})

	t.Run("so does deleting its namespace", func(t *testing.T) {
		wanted := w.share(t, "by-namespace")
		suite.Must(t, hub.DeleteAndWait(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: wanted.Namespace}}))
		w.wantPasswords(t, wanted.Name, "")
	})

	t.Run("no crash, error or stale cache leaves a copy behind", func(t *testing.T) {
		kcmtest.Interrupt(t, hub, func(namespace string) {
			suite.Must(t, w.hub.Delete(t.Context(), w.shareIn(t, namespace, "interrupted")))
			kcmtest.Settle(t, hub)
			// Interrupt compares only the hub, so the members need an assertion.
			w.wantPasswords(t, "interrupted", "")
		})
	})

	t.Run("while a member is down, the other is served and deletion waits", func(t *testing.T) {
		wanted := w.share(t, "outage")
		suite.Must(t, w.Fleet["west"].Stop())
		w.put(t, wanted.Namespace, wanted.Name, "password", []byte("second"))
		kcmtest.Settle(t, hub)
		w.wantStatus(t, wanted, "west", "connection refused")
		if got := w.password(t, "east", wanted.Name); got != "second" {
			t.Errorf("east has %q", got)
		}

		suite.Must(t, w.hub.Delete(t.Context(), wanted))
		kcmtest.Settle(t, hub)
		// The finalizer holds the object until west is back.
		w.wantStatus(t, wanted, "east", "Removed")
		if got := w.password(t, "east", wanted.Name); got != "" {
			t.Errorf("east still has %q", got)
		}

		_, err := w.Fleet["west"].Start()
		suite.Must(t, err)
		if got := w.password(t, "west", wanted.Name); got != "first" {
			t.Errorf("west came back with %q", got)
		}
		w.register(t, "west")
		suite.Must(t, hub.WaitForDeletion(t.Context(), wanted))
		w.wantPasswords(t, wanted.Name, "")
	})

	if denials, err := hub.Denials(); err != nil || len(denials) > 0 {
		t.Errorf("the operator's role is not enough: %v, %v", denials, err)
	}
}
