package interrupted_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func clusterRole(name string) *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{ObjectMeta: kit.Meta("", name)}
}

func TestNothingIsLeftOfWhatARunMakes(t *testing.T) {
	var extras []string
	f := newFixture(t, subject{
		reconcile: func(p *pass) error {
			// Nothing ever removes this finalizer.
			if controllerutil.AddFinalizer(p.widget, kit.Finalizer) {
				return p.Update(p.ctx, p.widget)
			}
			return errors.Join(
				client.IgnoreAlreadyExists(p.Create(p.ctx, kit.Namespace("tenant"))),
				client.IgnoreAlreadyExists(p.Create(p.ctx, kit.Held(kit.ConfigMap("tenant", "held")))),
				client.IgnoreAlreadyExists(p.Create(p.ctx, kit.Held(kit.ConfigMap("default", "held")))),
			)
		},
		scenario: func(p *play) {
			extras = append(extras, kcmtest.Namespace(p.t, p.env))
			generated := p.Add(&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{GenerateName: "generated-", Labels: map[string]string{"run": "true"}}})
			p.Add(kit.Held(clusterRole("scenarios")), generated)
			p.Add(&coordinationv1.Lease{ObjectMeta: kit.Meta("default", "scenarios")})
			t.Run("one", func(t *testing.T) { t.Run("two", func(*testing.T) { p.Add(clusterRole("nested")) }) })
			p.WantGone(kit.Namespace("tenant"))
			deleting(p)
			kcmtest.Refuse(p.t, p.env, "create", &corev1.ConfigMap{}, errors.New("this must not reach the next run"))
		},
	})
	f.wantPass()
	f.c.WantGone(kit.Namespace("tenant"), kit.ConfigMap("tenant", "held"), kit.ConfigMap("default", "held"), clusterRole("scenarios"), clusterRole("nested"), kit.Namespace(extras[0]))
	var roles rbacv1.ClusterRoleList
	kit.Must(t, f.c.List(t.Context(), &roles, client.HasLabels{"run"}))
	if len(roles.Items) > 0 {
		t.Errorf("%d ClusterRoles are left", len(roles.Items))
	}
	kcmtest.Settle(t, f.env)
}

func TestOlderObjectsAreComparedAndPutBack(t *testing.T) {
	var home string
	f := newFixture(t, subject{
		reconcile: func(p *pass) error {
			if p.status("registered") != "" {
				return nil
			}
			registry := kit.ConfigMap(home, "registry")
			if err := p.live.Get(p.ctx, client.ObjectKeyFromObject(registry), registry); err != nil {
				return err
			}
			registry.Data["members"] += ",db"
			return inTurn(func() error { return p.Update(p.ctx, registry) }, func() error { return p.setStatus("registered", "yes") })
		},
		scenario: func(p *play) {
			p.Remove(kit.ConfigMap(home, "doomed"))
			p.Merge(kit.ConfigMap(home, "frozen"), `{"immutable":true}`)
			kit.Must(p.t, p.DeleteAllOf(t.Context(), &corev1.Secret{}, client.InNamespace(home)))
			p.create("")
		},
	})
	home = kcmtest.Namespace(t, f.env)
	registry, frozen := kit.ConfigMap(home, "registry"), kit.ConfigMap(home, "frozen")
	registry.Data = map[string]string{"members": "first"}
	for _, object := range []client.Object{registry, frozen.DeepCopy(), kit.ConfigMap(home, "doomed"), &corev1.Secret{ObjectMeta: kit.Meta(home, "one-of-all")}} {
		f.c.Add(object)
	}
	told := f.wantFailure(`/registry: data.members is "first,db,db"; undisturbed, it is "first,db"`)
	wantNone(t, told, "no fault at all", "an assertion")
	f.c.WantPresent(registry, frozen, kit.ConfigMap(home, "doomed"), &corev1.Secret{ObjectMeta: kit.Meta(home, "one-of-all")})
	if registry.Data["members"] != "first" || frozen.Immutable != nil {
		t.Errorf("the registry has %q, and immutable is %v", registry.Data, frozen.Immutable)
	}
}

func TestAnOlderObjectDoesNotGoWithTheOwnerThatAdoptedIt(t *testing.T) {
	f := newFixture(t, subject{scenario: func(p *play) {
		p.Add(clusterRole("tenant"))
		p.settle()
	}})
	team := kit.Namespace(kcmtest.Namespace(t, f.env))
	precious := f.c.Add(kit.ConfigMap(team.Name, "precious"))
	kcmtest.Manager(t, f.env, nil, ctrl.Options{}, func(mgr ctrl.Manager) error {
		c, events := mgr.GetClient(), mgr.GetEventRecorderFor("tenants")
		return ctrl.NewControllerManagedBy(mgr).For(clusterRole("")).Owns(&corev1.Namespace{}).Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			tenant, adopted := clusterRole("tenant"), kit.Namespace(team.Name)
			if err := c.Get(ctx, request.NamespacedName, tenant); err != nil || request.Name != "tenant" {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			events.Event(tenant, corev1.EventTypeNormal, "Adopting", "the namespace")
			_, err := ctrl.CreateOrUpdate(ctx, c, adopted, func() error { return ctrl.SetControllerReference(tenant, adopted, c.Scheme()) })
			return ctrl.Result{}, err
		}))
	})
	f.wantPass()
	f.c.WantPresent(team, precious)
	var events corev1.EventList
	kit.Must(t, f.c.List(t.Context(), &events, client.MatchingFields{"reason": "Adopting"}))
	if len(team.OwnerReferences) > 0 || len(events.Items) > 0 {
		t.Errorf("the owners %v are left, and %d Events", team.OwnerReferences, len(events.Items))
	}
}

func TestWhatTheOperatorDoesForTheNamespaceIsPartOfTheRun(t *testing.T) {
	f := newFixture(t, subject{scenario: func(*play) {}, setup: func(mgr ctrl.Manager) error {
		return ctrl.NewControllerManagedBy(mgr).For(&corev1.Namespace{}).Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			if !strings.HasPrefix(request.Name, "testwhattheoperator") {
				return ctrl.Result{}, nil
			}
			return ctrl.Result{}, client.IgnoreAlreadyExists(mgr.GetClient().Create(ctx, clusterRole("for-"+request.Name)))
		}))
	}})
	kit.WantText(t, f.wantPass(), "4 of 4")
	for _, namespace := range f.namespaces {
		f.c.WantGone(clusterRole("for-" + namespace))
	}
}

func TestNodesAndVolumesArePutBack(t *testing.T) {
	f := newFixture(t, subject{
		nodes:     true,
		reconcile: func(p *pass) error { return p.ensure(kit.StatefulSet(p.ns, "db", 1)) },
		scenario: func(p *play) {
			retained := kit.Claim(p.ns, "retained")
			retained.Spec.StorageClassName = ptr.To("retaining")
			p.Add(&storagev1.StorageClass{ObjectMeta: kit.Meta("", "retaining"), Provisioner: "kcmenv/simulated", ReclaimPolicy: ptr.To(corev1.PersistentVolumeReclaimRetain)})
			p.Add(retained)
			p.create("")
			pod, claim := kit.Pod(p.ns, "db-0"), kit.Claim(p.ns, "data-db-0")
			p.WantPresent(pod, claim)
			p.Merge(&corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}, `{"spec":{"persistentVolumeReclaimPolicy":"Retain"}}`)
			kit.Must(p.t, p.env.SetNodeReady(t.Context(), pod.Spec.NodeName, false))
		},
	})
	f.wantPass()
	var nodes corev1.NodeList
	var volumes corev1.PersistentVolumeList
	kit.Must(t, errors.Join(f.c.List(t.Context(), &nodes), f.c.List(t.Context(), &volumes)))
	for _, node := range nodes.Items {
		if len(node.Spec.Taints) > 0 {
			t.Errorf("%s has the taints %v", node.Name, node.Spec.Taints)
		}
	}
	if len(volumes.Items) > 0 {
		t.Errorf("%d volumes are left", len(volumes.Items))
	}
}

func TestTheClaimsOfAStatefulSetInAnOlderNamespaceAreRemoved(t *testing.T) {
	f := newFixture(t, subject{nodes: true, reconcile: func(p *pass) error {
		return client.IgnoreAlreadyExists(p.Create(p.ctx, kit.StatefulSet("default", "elsewhere", 1)))
	}})
	f.wantPass()
	f.c.WantGone(kit.Claim("default", "data-elsewhere-0"), kit.Pod("default", "elsewhere-0"))
}

func TestATimeThatIsSetAnewInAnOlderObjectIsNoChange(t *testing.T) {
	f := newFixture(t, subject{reconcile: addConfigMap})
	older, began := kit.ConfigMap(kcmtest.Namespace(t, f.env), "older"), time.Now()
	older.Data = map[string]string{"at": began.Format(time.RFC3339)}
	f.c.Add(older)
	f.scenario = func(p *play) {
		// Only the third run comes in another second.
		if p.n == 3 {
			p.Merge(older, fmt.Sprintf(`{"data":{"at":%q}}`, began.Add(time.Second).Format(time.RFC3339)))
		}
		p.create("")
	}
	f.wantPass()
}

func TestAFinalizerGetsToCleanUpBetweenRuns(t *testing.T) {
	newFixture(t, subject{
		reconcile: func(p *pass) error {
			if p.widget.GetDeletionTimestamp() == nil {
				p.cloud.Store(p.widget.GetUID(), true)
			}
			return p.finalizing(p.configMap("db"), func(release func() error) error {
				if p.has(p.secret("credentials")) {
					p.cloud.Delete(p.widget.GetUID())
				}
				return release()
			})
		},
		scenario: func(p *play) {
			p.Add(&corev1.Secret{ObjectMeta: kit.Meta(p.ns, "credentials")})
			p.create("")
			kit.Must(p.t, kit.Unless(p.machines() == 1, "there are %d machines", p.machines()))
		},
	}).wantPass()
}

func TestAnotherTestsObjectsAreLeftAlone(t *testing.T) {
	f := newFixture(t, subject{reconcile: addConfigMap})
	theirs := kcmtest.Namespace(&usersTest{T: t, name: "TestAnother"}, f.env)
	wishes, done := make(chan int), make(chan error)
	go func() {
		for n := range wishes {
			name := fmt.Sprint("theirs-", n)
			done <- errors.Join(f.c.Create(t.Context(), clusterRole(name)), f.c.Create(t.Context(), kit.ConfigMap(theirs, name)))
		}
	}()
	defer close(wishes)
	f.scenario = func(p *play) {
		wishes <- p.n
		kit.Must(t, <-done)
		p.create("")
	}
	f.wantPass()
	for n := range len(f.namespaces) {
		name := fmt.Sprint("theirs-", n+1)
		f.c.WantPresent(kit.ConfigMap(theirs, name))
		f.c.Remove(clusterRole(name))
	}
}

func TestParallelTestsTakeTurns(t *testing.T) {
	shared := newFixture(t, subject{reconcile: addConfigMap})
	for n := range 2 {
		t.Run(fmt.Sprint(n), func(t *testing.T) {
			t.Parallel()
			f := &fixture{t: t, user: &usersTest{T: t}, env: shared.env, c: kit.NewClient(t, shared.env.Config)}
			f.scenario = func(p *play) {
				p.Add(clusterRole("the-same-name"))
				p.create("")
			}
			kit.WantText(t, f.wantPass(), "4 of 4")
		})
	}
}

func TestAReconcilerThatUsesTheTestsClientIsInterruptedToo(t *testing.T) {
	f := newFixture(t, subject{})
	f.reconcile = func(p *pass) error {
		p.Client = f.c.Client
		return forgetSecondSecret(p)
	}
	f.wantFailure("creates Secret db-ssl, and then crashes")
}

func TestACrashLeavesNoGapInWebhooksOrLeadership(t *testing.T) {
	hook := admissionv1.ValidatingWebhook{
		Name: "secrets.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: ptr.To(admissionv1.SideEffectClassNone),
		ClientConfig: admissionv1.WebhookClientConfig{Service: &admissionv1.ServiceReference{Path: ptr.To("check")}},
		Rules: []admissionv1.RuleWithOperations{{
			Operations: []admissionv1.OperationType{admissionv1.Create},
			Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"secrets"}},
		}},
	}
	env := &kcmenv.Environment{CRDs: widgetCRDs()}
	env.WebhookInstallOptions.ValidatingWebhooks = []*admissionv1.ValidatingWebhookConfiguration{{ObjectMeta: kit.Meta("", "check"), Webhooks: []admissionv1.ValidatingWebhook{hook}}}
	kcmtest.Start(t, env)
	var checked atomic.Int32
	fixtureOn(t, env, subject{
		reconcile: addConfigMap,
		options:   ctrl.Options{LeaderElection: true, LeaderElectionID: "widgets", LeaderElectionNamespace: "default", LeaseDuration: ptr.To(time.Hour)},
		setup: func(mgr ctrl.Manager) error {
			time.Sleep(100 * time.Millisecond) // This is the gap.
			mgr.GetWebhookServer().Register("/check", &webhook.Admission{Handler: admission.HandlerFunc(func(context.Context, admission.Request) admission.Response {
				checked.Add(1)
				return admission.Allowed("")
			})})
			return nil
		},
		scenario: func(p *play) {
			p.Add(widget(p.ns))
			for n := range 20 {
				p.Add(&corev1.Secret{ObjectMeta: kit.Meta(p.ns, fmt.Sprint("checked-", n))})
			}
		},
	}).wantPass()
	if checked.Load() == 0 {
		t.Error("the webhook was never called")
	}
}
