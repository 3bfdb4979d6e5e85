package unchanged

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
)

// patience is less than the 30 s after which a stock collector would find the CRD by itself.
const patience = 20 * time.Second

var ctx = context.Background()

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func cartWithChild(t *testing.T, name string) (*unstructured.Unstructured, *corev1.ConfigMap) {
	t.Helper()
	cart, child := &unstructured.Unstructured{}, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name}}
	cart.SetAPIVersion("shop.example.com/v1")
	cart.SetKind("Cart")
	cart.SetNamespace("default")
	cart.SetName(name)
	must(t, c.Create(ctx, cart))
	must(t, controllerutil.SetControllerReference(cart, child, c.Scheme()))
	must(t, c.Create(ctx, child))
	return cart, child
}

func awaitGone(t *testing.T, object client.Object) {
	t.Helper()
	err := wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, patience, true, func(ctx context.Context) (bool, error) {
		return apierrors.IsNotFound(c.Get(ctx, client.ObjectKeyFromObject(object), object)), nil
	})
	if err != nil {
		t.Fatalf("%s is still there: %v", object.GetName(), err)
	}
}

func TestObjects(t *testing.T) {
	cart, child := cartWithChild(t, "by-hand")
	must(t, c.Delete(ctx, child))
	must(t, c.Delete(ctx, cart))
	awaitGone(t, cart)
}

func TestCascade(t *testing.T) {
	t.Parallel()
	cart, child := cartWithChild(t, "cascading")
	must(t, c.Delete(ctx, cart))
	awaitGone(t, child)
}

func TestOrphaning(t *testing.T) {
	t.Parallel()
	cart, child := cartWithChild(t, "orphaning")
	must(t, c.Delete(ctx, cart, client.PropagationPolicy(metav1.DeletePropagationOrphan)))
	awaitGone(t, cart)
	orphan := &corev1.ConfigMap{}
	if must(t, c.Get(ctx, client.ObjectKeyFromObject(child), orphan)); len(orphan.OwnerReferences) > 0 {
		t.Errorf("the orphan still has the owners %v", orphan.OwnerReferences)
	}
}

func TestNamespace(t *testing.T) {
	t.Parallel()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}}
	must(t, c.Create(ctx, namespace))
	must(t, c.Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "content"}}))
	must(t, c.Delete(ctx, namespace))
	awaitGone(t, namespace)
}
