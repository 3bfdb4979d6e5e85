#!/usr/bin/env bash
# Scaffolds a kubebuilder project with webhooks, changes only the envtest import,
# and runs its suites in each usual way. Needs zip. The project asks for
# Kubernetes 1.37 unless ENVTEST_K8S_VERSION says otherwise.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
unset KUBEBUILDER_ASSETS
serve_module
export CONTROLLER_TOOLS_VERSION=v0.23.0 PATH=$work/tools:$PATH
GOBIN=$work/tools go install sigs.k8s.io/kubebuilder/v4@v4.16.0

step scaffolding
mkdir "$work/shop"
cd "$work/shop"
kubebuilder init --domain example.com --repo example.com/shop
kubebuilder create api --group shop --version v1 --kind Cart --resource --controller --make=false
kubebuilder create api --group shop --version v2 --kind Cart --resource --controller=false --make=false
kubebuilder create webhook --group shop --version v1 --kind Cart --defaulting --programmatic-validation --conversion --spoke v2 --make=false

edit() {
  local script=$1 file
  shift
  for file; do sed "$script" "$file" >"$work/edited" && cp "$work/edited" "$file"; done
}
suites=(internal/controller/suite_test.go internal/webhook/v1/webhook_suite_test.go)
theirs='"sigs.k8s.io/controller-runtime/pkg/envtest"'
ours="envtest \"$module/kcmenv\""
edit "s|$theirs|$ours|" "${suites[@]}"
go get "$module/kcmenv@$version"
edit "s|\$(LOCALBIN)/setup-envtest|\$(LOCALBIN)/kcmenv|; s|sigs.k8s.io/controller-runtime/tools/setup-envtest,\$(ENVTEST_VERSION)|$module/cmd/kcmenv,$version|" Makefile

step "make test, with kcmenv for setup-envtest"
make test
test -x bin/k8s/*/kube-controller-manager || fail "the Makefile fetched no kube-controller-manager"
step "bare go test"
go test -count=1 ./internal/...

cat >internal/controller/cascade_test.go <<'GO'
package controller

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	shopv1 "example.com/shop/api/v1"
)

var _ = It("collects a Cart's child", func() {
	cart := &shopv1.Cart{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "owner"}, Spec: shopv1.CartSpec{Foo: new("x")}}
	Expect(k8sClient.Create(ctx, cart)).To(Succeed())
	child := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "child"}}
	Expect(controllerutil.SetControllerReference(cart, child, k8sClient.Scheme())).To(Succeed())
	Expect(k8sClient.Create(ctx, child)).To(Succeed())
	Expect(k8sClient.Delete(ctx, cart)).To(Succeed())
	Eventually(func() bool { return errors.IsNotFound(k8sClient.Get(ctx, client.ObjectKeyFromObject(child), child)) }, "10s").Should(BeTrue())
})
GO
# The scaffolded webhook suite has no specs, so it has not started a cluster yet.
# With v2 in its scheme, the collector reads Carts through the conversion webhook.
sed 's|^package controller|package v1|' internal/controller/cascade_test.go >internal/webhook/v1/cascade_test.go
cat >internal/webhook/v1/conversion_test.go <<'GO'
package v1

import (
	"k8s.io/client-go/kubernetes/scheme"

	shopv2 "example.com/shop/api/v2"
)

var _ = shopv2.AddToScheme(scheme.Scheme)
GO
cat >internal/controller/kcmtest_test.go <<GO
package controller

import (
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"$module/kcmenv"
	"$module/kcmenv/kcmtest"
)

var _ = It("works with kcmtest, and the project's own RBAC", func() {
	env := &kcmenv.Environment{}
	kcmtest.Start(GinkgoT(), env)
	Expect(kcmtest.Namespace(GinkgoT(), env)).To(HavePrefix("works-with-kcmtest-"))
	cfg, err := env.ServiceAccountConfig(ctx, types.NamespacedName{Namespace: "system", Name: "controller-manager"}, "../../config/rbac")
	Expect(err).NotTo(HaveOccurred())
	configMaps := kubernetes.NewForConfigOrDie(cfg).CoreV1().ConfigMaps("system")
	Expect(configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "lock"}}, metav1.CreateOptions{})).NotTo(BeNil())
})
GO
step "the added specs, under ginkgo -p"
go get -tool github.com/onsi/ginkgo/v2/ginkgo@"$(go list -m -f '{{.Version}}' github.com/onsi/ginkgo/v2)"
go tool ginkgo -p --procs=2 ./internal/...

step "the deletion log beside a failing spec"
edit 's|Should(BeTrue())|Should(BeTrue())\n\tEventually(func() bool { return false }, "200ms").Should(BeTrue())|' internal/controller/cascade_test.go
if go test -count=1 ./internal/controller >"$work/output"; then fail "the spoiled spec passed"; fi
grep 'garbage collector: deleted' "$work/output" || fail "the deletion is not shown"
edit '/return false/d' internal/controller/cascade_test.go

step "the cascade with plain envtest, which must fail"
rm internal/controller/kcmtest_test.go
edit "s|$ours|$theirs|" "${suites[@]}"
if go test -count=1 ./internal/controller >"$work/output"; then fail "the cascade passed without a garbage collector"; fi
grep "FAIL.*collects a Cart's child" "$work/output" || fail "it failed for another reason: $(cat "$work/output")"
step passed
