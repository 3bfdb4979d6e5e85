package ginkgo_test

import (
	"context"
	"errors"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// mirrorSecrets is an operator that gives each Secret a ConfigMap, unless its name says otherwise.
func mirrorSecrets(mgr ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(mgr).For(&corev1.Secret{}).Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		if err := mgr.GetClient().Get(ctx, request.NamespacedName, &corev1.Secret{}); err != nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		switch request.Name {
		case "unlicensed":
			return ctrl.Result{}, errors.New("no licence")
		case "misspelt":
			return ctrl.Result{}, reconcile.TerminalError(errors.New("check the spelling"))
		case "careless":
			_ = mgr.GetClient().Create(ctx, configMap(request.Namespace, request.Name))
			return ctrl.Result{}, nil
		default:
			return ctrl.Result{}, client.IgnoreAlreadyExists(mgr.GetClient().Create(ctx, configMap(request.Namespace, request.Name)))
		}
	}))
}

var _ = Describe("With one manager for all, a spec", Ordered, ContinueOnFailure, func() {
	var ns string
	create := func(name string) {
		Expect(c.Create(ctx, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: name}})).To(Succeed())
		kcmtest.Settle(GinkgoT(), testEnv)
	}
	BeforeAll(func() { kcmtest.Manager(GinkgoT(), testEnv, nil, ctrl.Options{}, mirrorSecrets) })
	BeforeEach(func() { ns = kcmtest.Namespace(GinkgoT(), testEnv) })

	It("passes after a refusal and a restart", func() {
		lift := kcmtest.Refuse(GinkgoT(), testEnv, "create", &corev1.ConfigMap{}, apierrors.NewServiceUnavailable("later"))
		create("mirrored")
		Expect(get(configMap(ns, "mirrored"))).NotTo(Succeed())
		lift()
		Expect(c.Delete(ctx, configMap(ns, "mirrored"))).To(Succeed())
		kcmtest.Restart(GinkgoT(), testEnv)
		Expect(get(configMap(ns, "mirrored"))).To(Succeed())
	})

	It("has an operator that gives up", func() {
		create("misspelt")
		Expect(get(configMap(ns, "misspelt"))).To(Succeed())
	})

	It("passes although its operator is interrupted", func() {
		kcmtest.Interrupt(GinkgoT(), testEnv, func(namespace string) {
			ns = namespace
			create("mirrored")
			Expect(get(configMap(ns, "mirrored"))).To(Succeed())
		})
	})

	It("has an operator that drops an error", func() {
		kcmtest.Interrupt(GinkgoT(), testEnv, func(namespace string) {
			ns = namespace
			create("careless")
			Expect(get(configMap(ns, "careless"))).To(Succeed())
		})
	})

	It("passes with an error that it expects", func() {
		kcmtest.ExpectError(GinkgoT(), testEnv, "no licence")
		create("unlicensed")
	})
})
