// Package ginkgo_test is a suite whose specs fail on purpose. TestGinkgo, in kcmtest,
// runs it and reads their output. It is a module of its own, to keep Ginkgo out of kcmenv's.
package ginkgo_test

import (
	"context"
	"testing"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	envtest "github.com/kcmenv/envtest-kcm/kcmenv"
)

var (
	ctx     = context.Background()
	testEnv = &envtest.Environment{ControllerManager: envtest.ControllerManager{Controllers: []string{"+workloads"}}}
	c       client.Client
)

func TestSuite(t *testing.T) {
	RegisterFailHandler(Fail)
	RunSpecs(t, "Habits")
}

var _ = BeforeSuite(func() {
	logf.SetLogger(GinkgoLogr)
	cfg, err := testEnv.Start()
	Expect(err).NotTo(HaveOccurred())
	DeferCleanup(testEnv.Stop)
	c, err = client.New(cfg, client.Options{})
	Expect(err).NotTo(HaveOccurred())
})

func configMap(namespace, name string, finalizers ...string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Finalizers: finalizers}}
}

// family creates an owner and its child, whose name ends in "-child".
func family(namespace, name string) (owner, child *corev1.ConfigMap) {
	owner, child = configMap(namespace, name), configMap(namespace, name+"-child")
	Expect(c.Create(ctx, owner)).To(Succeed())
	Expect(controllerutil.SetControllerReference(owner, child, c.Scheme())).To(Succeed())
	Expect(c.Create(ctx, child)).To(Succeed())
	return owner, child
}

func get(object *corev1.ConfigMap) error {
	return c.Get(ctx, client.ObjectKeyFromObject(object), &corev1.ConfigMap{})
}

// loseTheRace lets the collector go first, which in a real suite it does only most of the time.
func loseTheRace(object *corev1.ConfigMap) {
	Expect(testEnv.WaitForDeletion(ctx, object)).To(Succeed())
}
