package ginkgo_test

import (
	"context"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// releaseConfigMaps is an operator that removes the finalizers of ConfigMaps that are being deleted.
func releaseConfigMaps(mgr ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		var object corev1.ConfigMap
		if err := mgr.GetClient().Get(ctx, request.NamespacedName, &object); err != nil || object.DeletionTimestamp == nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		object.Finalizers = nil
		return ctrl.Result{}, client.IgnoreNotFound(mgr.GetClient().Update(ctx, &object))
	}))
}

var _ = Describe("With the report, a spec", func() {
	BeforeEach(func() { kcmtest.ReportOnFailure(GinkgoT(), testEnv) })

	It("forgets to make its pods ready", func() {
		ns, labels := kcmtest.Namespace(GinkgoT(), testEnv), map[string]string{"app": "web"}
		web := &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "forgotten"}, Spec: appsv1.DeploymentSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}}},
		}}
		Expect(c.Create(ctx, web)).To(Succeed())
		Eventually(func(g Gomega) {
			g.Expect(c.Get(ctx, client.ObjectKeyFromObject(web), web)).To(Succeed())
			g.Expect(web.Status.Replicas).To(BeEquivalentTo(1))
		}, "1m").Should(Succeed())
		Expect(web.Status.ReadyReplicas).To(BeEquivalentTo(1))
	})

	It("lacks a grant", func() {
		cfg, err := testEnv.ServiceAccountConfig(ctx, types.NamespacedName{Namespace: "default", Name: "ungranted"})
		Expect(err).NotTo(HaveOccurred())
		operator, err := client.New(cfg, client.Options{})
		Expect(err).NotTo(HaveOccurred())
		Expect(operator.List(ctx, &corev1.SecretList{})).To(Succeed())
	})

	for _, which := range []string{"first", "second"} {
		It("passes with the "+which+" manager", func() {
			ns := kcmtest.Namespace(GinkgoT(), testEnv)
			kcmtest.Manager(GinkgoT(), testEnv, nil, ctrl.Options{}, releaseConfigMaps)
			Expect(kcmtest.Client(GinkgoT(), testEnv).Create(ctx, configMap(ns, "finalized", "example.com/cleanup"))).To(Succeed())
			owner, _ := family(ns, "tidy")
			Expect(testEnv.DeleteAndWait(ctx, owner)).To(Succeed())
		})
	}
})
