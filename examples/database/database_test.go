package database

import (
	"slices"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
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
		suite.Must(t, env.WaitForReady(t.Context(), &corev1.Service{ObjectMeta: f.named("db")}, f.claim()))
	})

	t.Run("a rollout stalls on a missing image, and recovers", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: f.db.Namespace}}
		suite.Must(t, env.SetPodState(t.Context(), namespace, kcmenv.PodNoImage))
		f.patch(`{"spec":{"image":"db:2"}}`)
		suite.Eventually(t, "db-2 waits for its image", func() bool {
			pod := &corev1.Pod{}
			err := f.client.Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: "db-2"}, pod)
			return err == nil && slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool {
				return c.State.Waiting != nil && c.State.Waiting.Reason == "ImagePullBackOff"
			})
		})
		f.awaitUnready("RollingOut", "2 of 3")
		if image := f.pod("db-0").Spec.Containers[0].Image; image != "db:1" {
			t.Errorf("the rollout went on to db-0, which has %s", image)
		}

		suite.Must(t, env.SetPodState(t.Context(), namespace, kcmenv.PodReady))
		suite.Must(t, env.WaitForReady(t.Context(), f.db))
		if image := f.pod("db-0").Spec.Containers[0].Image; image != "db:2" {
			t.Errorf("the Database is ready, but db-0 has %s", image)
		}
	})

	t.Run("a backup fails twice, and then succeeds", func(t *testing.T) {
		f := newFixture(t, env, Spec{Backup: "monday"})
		job := &batchv1.Job{ObjectMeta: f.named("db-monday")}
		for _, code := range []int32{1, 1, 0} {
			suite.Must(t, env.SetPodState(t.Context(), job, kcmenv.PodExited(code)))
		}
		suite.Eventually(t, "the backup is recorded", func() bool {
			f.refresh(f.db)
			return f.db.Status.LastBackup == "monday"
		})
		if f.refresh(job); job.Status.Failed != 2 {
			t.Errorf("the Job counts %d failures, want 2", job.Status.Failed)
		}
	})

	t.Run("a lost node degrades it until the node is back", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		node := f.pod("db-0").Spec.NodeName
		suite.Must(t, env.SetNodeReady(t.Context(), node, false))
		f.awaitUnready("Degraded", "of 3")
		suite.Must(t, env.SetNodeReady(t.Context(), node, true))
		suite.Must(t, env.WaitForReady(t.Context(), f.db))
	})

	t.Run("its claims and volumes go with it", func(t *testing.T) {
		f := newFixture(t, env, Spec{})
		claim := f.claim()
		suite.Must(t, env.DeleteAndWait(t.Context(), f.db))
		suite.Must(t, env.WaitForDeletion(t.Context(), claim, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName}}))
	})

	t.Run("with keepData, a successor finds the same volumes", func(t *testing.T) {
		f := newFixture(t, env, Spec{KeepData: true})
		before := f.claim().Spec.VolumeName
		suite.Must(t, env.DeleteAndWait(t.Context(), f.db))
		if f.create(Spec{}); f.claim().Spec.VolumeName != before {
			t.Errorf("db-0 has the volume %s, want %s", f.claim().Spec.VolumeName, before)
		}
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
	suite.Must(f.t, f.env.WaitForReady(f.t.Context(), f.db))
}

func (f *fixture) named(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: f.namespace, Name: name}
}

func (f *fixture) refresh(object client.Object) {
	suite.Must(f.t, f.client.Get(f.t.Context(), client.ObjectKeyFromObject(object), object))
}

func (f *fixture) patch(patch string) {
	suite.Must(f.t, f.client.Patch(f.t.Context(), f.db, client.RawPatch(types.MergePatchType, []byte(patch))))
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

func (f *fixture) awaitUnready(reason, message string) {
	suite.Eventually(f.t, "the Database reports "+reason, func() bool {
		f.refresh(f.db)
		ready := meta.FindStatusCondition(f.db.Status.Conditions, "Ready")
		return ready.Reason == reason && strings.Contains(ready.Message, message)
	})
}
