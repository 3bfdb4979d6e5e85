package kcmenv_test

import (
	"context"
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func ExampleEnvironment() {
	ctx := context.Background()
	env := &kcmenv.Environment{FastNamespaceDeletion: true}
	cfg, err := env.Start()
	check(err)
	defer func() { check(env.Stop()) }()
	c, err := client.New(cfg, client.Options{})
	check(err)

	shop := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}}
	check(c.Create(ctx, shop))
	check(c.Delete(ctx, shop))
	fmt.Println(env.WaitForDeletion(ctx, shop))
	// Output: <nil>
}

func ExampleEnvironment_WaitForDeletion() {
	ctx := context.Background()
	env := &kcmenv.Environment{}
	cfg, err := env.Start()
	check(err)
	defer func() { check(env.Stop()) }()
	c, err := client.New(cfg, client.Options{})
	check(err)

	cart := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "cart", Finalizers: []string{"example.com/cleanup"}}}
	check(c.Create(ctx, cart))
	check(c.Delete(ctx, cart))

	ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	if err := env.WaitForDeletion(ctx, cart); err != nil {
		// The first line says how long it waited, and each of the others gives a cause.
		_, causes, _ := strings.Cut(err.Error(), "\n")
		fmt.Println(causes)
	}
	// Output: ConfigMap default/cart: finalizer "example.com/cleanup" remains; is its controller running?
}

func ExampleEnvironment_ServiceAccountConfig() {
	ctx := context.Background()
	env := &kcmenv.Environment{}
	_, err := env.Start()
	check(err)
	defer func() { check(env.Stop()) }()

	// In a kubebuilder project, the folder is config/rbac.
	cfg, err := env.ServiceAccountConfig(ctx, types.NamespacedName{Namespace: "system", Name: "controller-manager"}, "../testdata/rbac")
	check(err)
	operator, err := client.New(cfg, client.Options{})
	check(err)
	if operator.List(ctx, &corev1.NodeList{}) != nil {
		denials, err := env.Denials()
		check(err)
		fmt.Println(denials[0].User, "may not", denials[0].Verb, denials[0].Resource)
	}
	// Output: system:serviceaccount:system:controller-manager may not list nodes
}

func ExampleDenial() {
	fmt.Println(kcmenv.Denial{User: "operator", Verb: "watch", Group: "apps", Resource: "deployments", Namespace: "shop"})
	// Output: operator may not watch deployments of API group apps in namespace "shop"; allow it in a Role or ClusterRole with the rule {apiGroups: ["apps"], resources: ["deployments"], verbs: ["watch"]}
}

func ExampleControllerManager() {
	ctx := context.Background()
	plain := &envtest.Environment{} // Or any wrapper of it.
	cfg, err := plain.Start()
	check(err)
	defer func() { check(plain.Stop()) }()

	manager := kcmenv.ControllerManager{Controllers: []string{"+accounts"}}
	check(manager.Start(ctx, cfg))
	defer func() { check(manager.Stop()) }()

	c, err := client.New(cfg, client.Options{})
	check(err)
	var account corev1.ServiceAccount
	check(c.Get(ctx, client.ObjectKey{Namespace: "kube-system", Name: "default"}, &account))
	fmt.Println("the controllers have made", client.ObjectKeyFromObject(&account))
	// Output: the controllers have made kube-system/default
}

func ExampleFleet() {
	fleet := kcmenv.Fleet{"hub": {FastNamespaceDeletion: true}, "east": {}}
	check(fleet.Start(context.Background()))
	defer func() { check(fleet.Stop()) }()

	content, err := fleet.KubeConfig()
	check(err)
	kubeconfig, err := clientcmd.Load(content)
	check(err)
	fmt.Println(len(kubeconfig.Contexts), "contexts, with", kubeconfig.CurrentContext, "current")
	// Output: 2 contexts, with east current
}
