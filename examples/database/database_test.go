package database

import (
	"strings"
	"testing"

	"github.com/go-logr/logr"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/examples/internal/suite"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// No test here writes a status. The real controllers and scheduler do the work,
// on three simulated nodes.
func TestDatabase(t *testing.T) {
	ctrl.SetLogger(logr.Discard())
	env := &kcmenv.Environment{Nodes: 3, CRDDirectoryPaths: []string{"config/crd"}, Scheme: suite.Scheme(t, AddToScheme)}
	kcmtest.Start(t, env)
	kcmtest.Manager(t, env, nil, ctrl.Options{}, Setup)

	t.Run("it becomes ready, and its Service has endpoints", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		var endpoints discoveryv1.EndpointSliceList
		suite.Must(t, f.client.List(t.Context(), &endpoints, client.InNamespace(f.namespace)))
		if len(endpoints.Items) != 1 || len(endpoints.Items[0].Endpoints) != 3 {
			t.Errorf("got the endpoints %v, want three", endpoints.Items)
		}
	})

	t.Run("a rollout stalls until its image is published", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: f.namespace}}
		suite.Must(t, env.SetPodState(t.Context(), namespace, kcmenv.PodNoImage.ForImage("db:2")))
		suite.Must(t, f.client.Patch(t.Context(), f.db, client.RawPatch(types.MergePatchType, []byte(`{"spec":{"image":"db:2"}}`))))
		kcmtest.Settle(t, env)
		f.wantCondition("RollingOut", "2 of 3")
		f.wantImage("db-2", "db:2")
		f.wantImage("db-0", "db:1")

		suite.Must(t, env.SetPodState(t.Context(), namespace, kcmenv.PodReady))
		kcmtest.Settle(t, env)
		f.wantCondition("Running", "3 of 3")
		f.wantImage("db-0", "db:2")
	})

	t.Run("a backup fails twice, and then succeeds", func(t *testing.T) {
		f := newFixture(t, env, Spec{Backup: "monday"})
		job := &batchv1.Job{ObjectMeta: f.named("db-monday")}
		for _, code := range []int32{1, 1, 0} {
			suite.Must(t, env.SetPodState(t.Context(), job, kcmenv.PodExited(code)))
		}
		kcmtest.Settle(t, env)
		f.refresh(f.db)
		f.refresh(job)
		if f.db.Status.LastBackup != "monday" || job.Status.Failed != 2 {
			t.Errorf("the last backup is %q, after %d failures", f.db.Status.LastBackup, job.Status.Failed)
		}
	})

	t.Run("a lost node degrades it until the node is back", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		node := f.pod("db-0").Spec.NodeName
		suite.Must(t, env.SetNodeReady(t.Context(), node, false))
		kcmtest.Settle(t, env)
		f.wantCondition("Degraded", "of 3")

		suite.Must(t, env.SetNodeReady(t.Context(), node, true))
		kcmtest.Settle(t, env)
		f.wantCondition("Running", "3 of 3")
	})

	t.Run("its claims and volumes go with it", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		claim := f.claim()
		f.delete()
		for _, object := range []client.Object{claim, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName}}} {
			if err := f.client.Get(t.Context(), client.ObjectKeyFromObject(object), object); !apierrors.IsNotFound(err) {
				t.Errorf("got %v for %s, want NotFound", err, object.GetName())
			}
		}
	})

	t.Run("with keepData, a successor finds the same volumes", func(t *testing.T) {
		f := newFixture(t, env, Spec{KeepData: true})
		before := f.claim().Spec.VolumeName
		f.delete()
		f.create(Spec{})
		if after := f.claim().Spec.VolumeName; after != before {
			t.Errorf("db-0 has the volume %s, want %s", after, before)
		}
	})

	t.Run("no crash, error or stale cache changes the outcome", func(t *testing.T) {
		c := kcmtest.Client(t, env)
		kcmtest.Interrupt(t, env, func(namespace string) {
			f := &fixture{t: t, env: env, client: c, namespace: namespace}
			f.create(Spec{})
			f.delete()
		})
	})
}

// A fixture is a Database named db, with three ready replicas, in a namespace of its own.
type fixture struct {
	t         *testing.T
	env       *kcmenv.Environment
	client    client.Client
	namespace string
	db        *Database
}

func newFixture(t *testing.T, env *kcmenv.Environment, spec Spec) *fixture {
	f := &fixture{t: t, env: env, client: kcmtest.Client(t, env), namespace: kcmtest.Namespace(t, env)}
	f.create(spec)
	return f
}

func (f *fixture) create(spec Spec) {
	spec.Image, spec.Replicas = "db:1", 3
	f.db = &Database{ObjectMeta: f.named("db"), Spec: spec}
	suite.Must(f.t, f.client.Create(f.t.Context(), f.db))
	kcmtest.Settle(f.t, f.env)
	f.wantCondition("Running", "3 of 3")
}

func (f *fixture) delete() {
	suite.Must(f.t, f.client.Delete(f.t.Context(), f.db))
	kcmtest.Settle(f.t, f.env)
}

func (f *fixture) named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: f.namespace, Name: name}
}

func (f *fixture) refresh(object client.Object) {
	suite.Must(f.t, f.client.Get(f.t.Context(), client.ObjectKeyFromObject(object), object))
}

func (f *fixture) pod(name string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: f.named(name)}
	f.refresh(pod)
	return pod
}

// claim returns the PersistentVolumeClaim of the first replica.
func (f *fixture) claim() *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: f.named("data-db-0")}
	f.refresh(claim)
	return claim
}

func (f *fixture) wantCondition(reason, message string) {
	f.t.Helper()
	f.refresh(f.db)
	if ready := meta.FindStatusCondition(f.db.Status.Conditions, "Ready"); ready == nil || ready.Reason != reason || !strings.Contains(ready.Message, message) {
		f.t.Fatalf("the condition is %v, want %s with %q", ready, reason, message)
	}
}

func (f *fixture) wantImage(pod, want string) {
	f.t.Helper()
	if got := f.pod(pod).Spec.Containers[0].Image; got != want {
		f.t.Errorf("%s has the image %s, want %s", pod, got, want)
	}
}
