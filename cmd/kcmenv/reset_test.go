//go:build unix

package main

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func attachedReset(t *testing.T, host upped) {
	c := kit.NewClient(t, host.config)
	before := c.Add(kit.ConfigMap("default", "before"))
	env := &kcmenv.Environment{CRDs: []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Gizmo")}}
	attachTo(t, host.config, env)
	ns := c.Add(kit.Namespace("after"))
	after := c.Add(kit.Held(kit.Custom("Gizmo", "after", "held")))
	kit.Must(t, env.Reset(t.Context()))
	c.WantGone(ns, after)
	c.WantPresent(before, env.CRDs[0])

	// From the shell, it goes back to before this suite.
	kit.Must(t, env.Stop())
	widget := c.Add(kit.Custom("Widget", "default", "unreadable"))
	c.Merge(kit.CRD("Widget"), `{"spec": {"conversion": {"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"url": "https://127.0.0.1:1"}}},
		"versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}},
			{"name": "v2", "served": true, "storage": false, "schema": {"openAPIV3Schema": {"type": "object"}}}]}}`)
	shell(t, host.kubeconfig, "reset").succeeds()
	c.WantGone(before, env.CRDs[0], widget)
	c.WantPresent(&corev1.Node{ObjectMeta: kit.Meta("", "node-2")})
	c.Remove(kit.CRD("Widget"))
	c.AwaitGone(kit.CRD("Widget"))
	shell(t, host.kubeconfig, "reset").succeeds()
	c.WantPresent(kit.CRD("Widget"))
}

func attachedAfterWorkloads(t *testing.T, host upped) {
	earlier := &kcmenv.Environment{}
	c, _ := attachTo(t, host.config, earlier)
	ns := c.Add(kit.Namespace("installed")).GetName()
	web, db := c.Add(kit.Deployment(ns, "web", 2)), c.Add(kit.StatefulSet(ns, "db", 1))
	service, settings := c.Add(kit.Service(ns, "web")), c.Add(kit.ConfigMap(ns, "settings"), web)
	kit.Must(t, earlier.WaitForReady(t.Context(), web, db, service))
	kit.Must(t, earlier.Stop())

	env := &kcmenv.Environment{}
	attachTo(t, host.config, env)
	pods := func() sets.Set[types.UID] {
		kit.Must(t, env.WaitForReady(t.Context(), kit.Deployment(ns, "web", 0), kit.StatefulSet(ns, "db", 0), kit.Service(ns, "web")))
		var list corev1.PodList
		kit.Must(t, c.List(t.Context(), &list, client.InNamespace(ns)))
		uids := sets.New[types.UID]()
		for _, pod := range list.Items {
			if pod.DeletionTimestamp == nil {
				uids.Insert(pod.UID)
			}
		}
		return uids
	}

	first := pods()
	kit.Must(t, c.DeleteAllOf(t.Context(), &corev1.Pod{}, client.InNamespace(ns), client.GracePeriodSeconds(0)))
	var replaced sets.Set[types.UID]
	kit.Eventually(t, func() error {
		replaced = pods()
		return kit.Unless(len(replaced) == 3 && !replaced.HasAny(first.UnsortedList()...), "the pods have not been replaced")
	})
	for range 2 {
		kit.Must(t, env.Reset(t.Context()))
		if now := pods(); !now.Equal(replaced) {
			t.Fatalf("the pods were %v, and are %v", replaced, now)
		}
	}

	kit.Must(t, errors.Join(env.SetPodState(t.Context(), web, kcmenv.PodUnready), env.Reset(t.Context())))
	pods()

	c.Merge(web, `{"spec": {"replicas": 3, "template": {"metadata": {"annotations": {"rolled": "yes"}}}}}`)
	pods()
	kit.Must(t, env.Reset(t.Context()))
	if restored := web.(*appsv1.Deployment); len(pods()) != 3 || !c.Exists(restored) || *restored.Spec.Replicas != 2 {
		t.Errorf("got %d pods, and the Deployment %v", len(pods()), restored.Spec)
	}

	// The StatefulSet makes a new claim before Reset can bring back the old one, whose volume is then of no use.
	claim := kit.Claim(ns, "data-db-0")
	c.WantPresent(claim)
	volume := &corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}
	c.Remove(claim)
	c.Release(claim)
	c.AwaitGone(volume)
	kit.Must(t, c.DeleteAllOf(t.Context(), &corev1.Pod{}, client.InNamespace(ns), client.GracePeriodSeconds(0)))
	pods()
	kit.Must(t, env.Reset(t.Context()))
	pods()

	// What went with an owner or a namespace comes back too, and stays.
	for _, deleted := range []client.Object{kit.Deployment(ns, "web", 0), kit.Namespace(ns)} {
		c.Remove(deleted)
		kit.Must(t, env.Reset(t.Context()))
		c.Cascade("default")
		if c.WantPresent(kit.ConfigMap(ns, settings.GetName())); len(pods()) != 3 {
			t.Errorf("got %d pods after the deletion of %s", len(pods()), deleted.GetName())
		}
	}
	kit.Must(t, env.Stop())
	kcmenvCall(t, nil, "reset", "--kubeconfig", host.kubeconfig).succeeds()
	c.WantGone(kit.Namespace(ns))
}

func attachedAfterAFailedReset(t *testing.T, host upped) {
	c, refusing := kit.NewClient(t, host.config), new(atomic.Bool)
	namespace := c.Add(kit.Namespace("restored"))
	c.Add(kit.ConfigMap("restored", "content"))
	defer c.Remove(admit(t, c, admissionv1.Create, func(request admission.Request) admission.Response {
		return admission.ValidationResponse(request.Name != "canary" && !refusing.Load(), "not now")
	}))
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(c.Create(t.Context(), kit.ConfigMap("default", "canary"), client.DryRunAll)), "not now")
	})
	env := &kcmenv.Environment{}
	attachTo(t, host.config, env)
	c.Remove(namespace)
	c.AwaitGone(namespace)

	refusing.Store(true)
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(env.Reset(kit.Within(t, 3*time.Second))), "ConfigMap restored/content: has not come back", "not now")
	})
	refusing.Store(false)
	kit.Must(t, env.Reset(t.Context()))
	c.WantPresent(kit.ConfigMap("restored", "content"))
}

// attachedAcrossGaps leaves the host unable to observe denials, so it must come last.
func attachedAcrossGaps(t *testing.T, host upped) {
	c := kit.NewClient(t, host.config)
	// JSON takes six bytes for each of these characters, so 17 roles exceed the 100 MiB at which the log rotates.
	huge := []rbacv1.PolicyRule{{APIGroups: []string{""}, Resources: []string{"pods"}, Verbs: []string{"get"}, ResourceNames: []string{strings.Repeat("<", 1_040_000)}}}
	addHugeRoles := func() {
		for i := range 17 {
			role := &rbacv1.Role{ObjectMeta: kit.Meta("kube-public", fmt.Sprint("huge-", i)), Rules: huge}
			role.Labels = map[string]string{"first": fmt.Sprint(i == 0)}
			c.Add(role)
		}
	}
	// The event has the whole response.
	deleteRoles := func(options ...client.DeleteAllOfOption) {
		kit.Must(t, c.DeleteAllOf(t.Context(), &rbacv1.Role{}, append(options, client.InNamespace("kube-public"))...))
	}

	addHugeRoles()
	namespace := c.Add(kit.Namespace("across-a-gap"))
	wake := host.suspend(t)
	deleteRoles(client.MatchingLabels{"first": "true"}, client.DryRunAll)
	deleteRoles(client.MatchingLabels{"first": "false"}, client.DryRunAll)
	unseen, unswept := c.Add(&corev1.Secret{ObjectMeta: kit.Meta("default", "unseen")}), c.Add(&corev1.Secret{ObjectMeta: kit.Meta(namespace.GetName(), "unseen")})
	deleteRoles(client.MatchingLabels{"first": "true"}, client.DryRunAll)
	wake()
	c.Remove(namespace)
	c.AwaitGone(namespace)
	c.WantGone(unswept)
	shell(t, host.kubeconfig, "reset").succeeds()
	c.WantGone(unseen)

	// This event is too large to be written at all.
	addHugeRoles()
	deleteRoles()
	shell(t, host.kubeconfig, "reset").succeeds()
	c.WantPresent(&rbacv1.Role{ObjectMeta: kit.Meta("kube-public", "system:controller:bootstrap-signer")})
}
