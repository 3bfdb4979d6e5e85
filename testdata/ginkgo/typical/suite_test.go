// Package typical_test is written as most operators' suites are: a manager on "go Start", a namespace
// for each spec that AfterEach deletes, and polls of lists. It needs simulated nodes. With the build
// tag "plain" it knows nothing of kcmenv, for running under inject.
package typical_test

import (
	"context"
	"regexp"
	"testing"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

const (
	// timeout is for the polls that are bound to fail. The others have the default, which is long.
	timeout = 2 * time.Second
	// spareNode is the one that a spec may take down.
	spareNode = "node-2"
)

var (
	ctx = context.Background()
	cfg *rest.Config
	c   client.Client
	// ns is the current spec's namespace, which is named after the spec.
	ns string
)

func TestSuite(t *testing.T) {
	RegisterFailHandler(Fail)
	SetDefaultEventuallyTimeout(time.Minute)
	SetDefaultEventuallyPollingInterval(50 * time.Millisecond)
	RunSpecs(t, "Typical")
}

var _ = BeforeSuite(func() {
	ctrl.SetLogger(GinkgoLogr)
	var err error
	cfg, err = testEnv.Start()
	Expect(err).NotTo(HaveOccurred())
	DeferCleanup(testEnv.Stop)
	c, err = client.New(cfg, client.Options{})
	Expect(err).NotTo(HaveOccurred())

	mgr, err := ctrl.NewManager(cfg, ctrl.Options{Metrics: metricsserver.Options{BindAddress: "0"}})
	Expect(err).NotTo(HaveOccurred())
	Expect(setUp(mgr)).To(Succeed())
	running, stop := context.WithCancel(ctx)
	DeferCleanup(stop)
	go func() {
		defer GinkgoRecover()
		Expect(mgr.Start(running)).To(Succeed())
	}()
})

var _ = BeforeEach(func() {
	ns = regexp.MustCompile(`[^a-z]+`).ReplaceAllString(CurrentSpecReport().LeafNodeText, "-")
	Expect(c.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ns}})).To(Succeed())
	Expect(c.Create(ctx, &corev1.Secret{ObjectMeta: named("pg-password")})).To(Succeed())
})

var _ = AfterEach(func() {
	for _, name := range listOf("v1", "Secret").names() {
		Expect(client.IgnoreNotFound(c.Delete(ctx, &corev1.Secret{ObjectMeta: named(name)}))).To(Succeed())
	}
	Expect(c.DeleteAllOf(ctx, database(nil), client.InNamespace(ns))).To(Succeed())
	Expect(client.IgnoreNotFound(c.Delete(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ns}}))).To(Succeed())
	annotate(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: spareNode}}, "kcmenv/node-state", "Ready")
})

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: ns, Name: name} }

func annotate(object client.Object, key, value string) {
	GinkgoHelper()
	patch := `{"metadata":{"annotations":{"` + key + `":"` + value + `"}}}`
	Expect(c.Patch(ctx, object, client.RawPatch(types.MergePatchType, []byte(patch)))).To(Succeed())
}

type objects []metav1.PartialObjectMetadata

func listOf(apiVersion, kind string) objects {
	GinkgoHelper()
	list := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: apiVersion, Kind: kind + "List"}}
	Expect(c.List(ctx, list, client.InNamespace(ns))).To(Succeed())
	return list.Items
}

func (o objects) names() (names []string) {
	for _, object := range o {
		names = append(names, object.Name)
	}
	return names
}
