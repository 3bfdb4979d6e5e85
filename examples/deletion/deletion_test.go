// Package deletion_test shows the three deletions that never finish under plain envtest.
package deletion_test

import (
	"testing"

	"github.com/go-logr/logr/testr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestDeletionsComplete(t *testing.T) {
	// With a logger, each thing that the controllers delete is shown with its reason.
	logf.SetLogger(testr.New(t))
	env := &kcmenv.Environment{}
	kcmtest.Start(t, env)
	c := kcmtest.Client(t, env)

	t.Run("an owner takes its child along", func(t *testing.T) {
		ns := kcmtest.Namespace(t, env)
		owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "owner"}}
		must(t, c.Create(t.Context(), owner))
		child := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "child"}}
		must(t, controllerutil.SetControllerReference(owner, child, c.Scheme()))
		must(t, c.Create(t.Context(), child))

		must(t, env.DeleteAndWait(t.Context(), owner))
		if err := c.Get(t.Context(), client.ObjectKeyFromObject(child), child); !apierrors.IsNotFound(err) {
			t.Errorf("got %v, want the child to be gone", err)
		}
	})

	t.Run("a claim loses its finalizer", func(t *testing.T) {
		claim := &corev1.PersistentVolumeClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: kcmtest.Namespace(t, env), Name: "data"},
			Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
			},
		}
		must(t, c.Create(t.Context(), claim))

		must(t, env.DeleteAndWait(t.Context(), claim))
	})

	// This takes five seconds, as on a real cluster. FastNamespaceDeletion removes the wait.
	t.Run("a namespace goes with its contents", func(t *testing.T) {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}}
		must(t, c.Create(t.Context(), namespace))
		cart := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "cart"}}
		must(t, c.Create(t.Context(), cart))

		must(t, c.Delete(t.Context(), namespace))
		must(t, env.WaitForDeletion(t.Context(), namespace, cart))
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
