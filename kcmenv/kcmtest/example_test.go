package kcmtest_test

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func Example() {
	// In a real test, t is its *testing.T or GinkgoT().
	asTest("TestShop", func(t kcmtest.T) {
		env := &kcmenv.Environment{}
		kcmtest.Start(t, env)
		kcmtest.Manager(t, env, nil, manager.Options{}, func(manager.Manager) error {
			return nil // Add the operator's controllers and webhooks here.
		})

		c, ns := kcmtest.Client(t, env), kcmtest.Namespace(t, env)
		cart := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "cart"}}
		fmt.Printf("created in %.9s...: %v\n", ns, c.Create(context.Background(), cart))
		fmt.Println("deleted:", env.DeleteAndWait(context.Background(), cart))
	})
	// Output:
	// created in testshop-...: <nil>
	// deleted: <nil>
}
