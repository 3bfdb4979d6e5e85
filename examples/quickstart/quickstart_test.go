package quickstart_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestChildIsDeletedWithItsOwner(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	env := &kcmenv.Environment{}
	kcmtest.Start(t, env) // The cluster stops when the test ends.
	c, ctx := kcmtest.Client(t, env), t.Context()

	owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "owner"}}
	must(c.Create(ctx, owner))
	child := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "child"}}
	must(controllerutil.SetControllerReference(owner, child, c.Scheme()))
	must(c.Create(ctx, child))

	must(c.Delete(ctx, owner))
	must(env.WaitForDeletion(ctx, child)) // Under plain envtest, the child would stay.
}
