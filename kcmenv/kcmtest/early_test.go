package kcmtest_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

var (
	rounds = flag.Int("rounds", 15, "the rounds of each half of TestSettleIsNeverEarly")
	seed   = flag.Uint64("seed", 1, "the seed of TestSettleIsNeverEarly")
)

// promised is how long nothing may change after Settle.
const promised = 2 * time.Second

// Each round acts at random in one namespace, and settles. A witness then reports any change in that
// namespace within two seconds. The next round does not wait for that, but uses another namespace.
func TestSettleIsNeverEarly(t *testing.T) {
	for name, use := range map[string]func(*testing.T) (*kcmenv.Environment, kit.Client){"without nodes": useBasic, "with nodes": useNodes} {
		t.Run(name, func(t *testing.T) {
			env, c := use(t)
			options := manager.Options{Controller: config.Controller{UsePriorityQueue: ptr.To(*seed%2 == 0)}}
			kcmtest.Manager(t, env, nil, options, setUpWidgets)
			g := &game{t: t, c: c, random: rand.New(rand.NewPCG(*seed, uint64(env.Nodes))), nodes: env.Nodes > 0}
			w := newWitness(t, env, c)
			var namespaces []string
			var settling time.Duration
			for round := range *rounds {
				free := slices.DeleteFunc(slices.Clone(namespaces), w.watches)
				if len(free) == 0 {
					free = []string{kcmtest.Namespace(t, env)}
					namespaces = append(namespaces, free...)
				}
				g.makeRoom(free)
				g.namespace = pick(g, free...)
				moves := g.play()
				began := time.Now()
				kcmtest.Settle(t, env)
				settling += time.Since(began)
				w.begin(g.namespace, fmt.Sprintf("round %d of seed %d (%s)", round, *seed, strings.Join(moves, "; ")))
			}
			kit.Eventually(t, func() error {
				return kit.Unless(!slices.ContainsFunc(namespaces, w.watches), "the witness still watches")
			})
			t.Logf("%d rounds, %d changes seen, %s in Settle", *rounds, w.end(), settling.Round(time.Second))
		})
	}
}

// A witness watches every kind that the rounds touch, apart from the control plane's Events.
type witness struct {
	t      *testing.T
	c      kit.Client
	marker *coordinationv1.Lease

	mu      sync.Mutex
	vigils  map[string]vigil
	changes []sighting
	ended   []vigil
}

// A vigil is the time after one Settle. version is the cluster's revision when that returned.
type vigil struct {
	namespace, round string
	version          uint64
	until            time.Time
}

type sighting struct {
	namespace, object string
	version           uint64
	at                time.Time
}

func newWitness(t *testing.T, env *kcmenv.Environment, c kit.Client) *witness {
	w := &witness{t: t, c: c, marker: &coordinationv1.Lease{ObjectMeta: kit.Meta(kcmtest.Namespace(t, env), "marker")}, vigils: map[string]vigil{}}
	c.Add(w.marker)
	for _, name := range []string{
		"widgets.v1." + kit.Group, "configmaps.v1.", "secrets.v1.", "services.v1.", "endpoints.v1.", "pods.v1.", "events.v1.",
		"persistentvolumeclaims.v1.", "persistentvolumes.v1.", "namespaces.v1.", "endpointslices.v1.discovery.k8s.io",
		"deployments.v1.apps", "replicasets.v1.apps", "statefulsets.v1.apps", "jobs.v1.batch",
	} {
		resource, _ := schema.ParseResourceArg(name)
		go kube.Follow(t.Context(), dynamic.NewForConfigOrDie(kit.Quiet(env.Config)).Resource(*resource), w.see, func(error) {})
	}
	return w
}

func (w *witness) see(object *unstructured.Unstructured, gone bool) {
	namespace := object.GetNamespace()
	switch source, _, _ := unstructured.NestedString(object.Object, "source", "component"); object.GetKind() {
	case "Event":
		if source != "widgets" {
			return
		}
	case "PersistentVolume":
		namespace, _, _ = unstructured.NestedString(object.Object, "spec", "claimRef", "namespace")
	case "Namespace":
		namespace = object.GetLabels()["of"]
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.changes = append(w.changes, sighting{
		namespace: namespace, object: fmt.Sprintf("%s %s (gone: %t)", object.GetKind(), object.GetName(), gone),
		version: kube.VersionOf(object.GetResourceVersion()), at: time.Now(),
	})
}

func (w *witness) begin(namespace, round string) {
	until := time.Now().Add(promised)
	w.c.Merge(w.marker, fmt.Sprintf(`{"spec":{"holderIdentity":%q}}`, round))
	w.vigils[namespace] = vigil{namespace: namespace, round: round, version: kube.VersionOf(w.marker.ResourceVersion), until: until}
	w.ended = append(w.ended, w.vigils[namespace])
}

func (w *witness) watches(namespace string) bool { return time.Now().Before(w.vigils[namespace].until) }

// end fails the test for each vigil that saw a change, and returns how many changes there were in all.
func (w *witness) end() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, v := range w.ended {
		i := slices.IndexFunc(w.changes, func(s sighting) bool {
			return s.namespace == v.namespace && s.version > v.version && s.at.Before(v.until)
		})
		if i >= 0 {
			w.t.Errorf("%s: %s changed %s after Settle", v.round, w.changes[i].object, promised-v.until.Sub(w.changes[i].at))
		}
	}
	return len(w.changes)
}

// A game makes random moves in a namespace. None of them waits for its effects.
type game struct {
	t         *testing.T
	c         kit.Client
	random    *rand.Rand
	nodes     bool
	namespace string
	names     int
	tooBig    []*corev1.Pod
}

func pick[T any](g *game, choices ...T) T { return choices[g.random.IntN(len(choices))] }

func (g *game) name(prefix string) string {
	g.names++
	return fmt.Sprint(prefix, "-", g.names)
}

func (g *game) play() (made []string) {
	moves := []func() string{g.applyWidget, g.applyWidget, g.applyWidget, g.deleteWidget, g.spoilPage, g.cascade, g.deleteClaim, g.deleteNamespace}
	if g.nodes {
		moves = append(moves, g.applyWidget, g.applyWidget, g.deletePod, g.steerPod, g.steerPod, g.runJob, g.crowdOut)
	}
	for range 1 + g.random.IntN(3) {
		made = append(made, pick(g, moves...)())
	}
	return made
}

func (g *game) must(err error) { kit.Must(g.t, client.IgnoreNotFound(err)) }

func (g *game) policy() client.PropagationPolicy {
	return client.PropagationPolicy(pick(g, metav1.DeletePropagationBackground, metav1.DeletePropagationForeground))
}

func (g *game) applyWidget() string {
	spec := widgetSpec{
		Failures: pick(g, 0, 0, 1, 4), Steps: pick(g, 0, 0, 0, 1, 3), StepMs: pick(g, 1, 30, 100), SleepMs: pick(g, 0, 0, 5, 40),
		Pages: g.random.IntN(4), Port: pick[int32](g, 80, 81),
	}
	if g.nodes {
		spec.Workload, spec.Replicas, spec.Seconds = pick(g, "web", "web", "db", "job"), g.random.Int32N(4), pick[int32](g, 0, 0, 0, 1)
	}
	object := widget(g.namespace, pick(g, "a", "b"))
	encoded, err := json.Marshal(spec)
	kit.Must(g.t, err)
	applied := fmt.Appendf(nil, `{"apiVersion":%q,"kind":"Widget","metadata":{"name":%q},"spec":%s}`, object.GetAPIVersion(), object.GetName(), encoded)
	g.must(g.c.Patch(g.t.Context(), object, client.RawPatch(types.ApplyPatchType, applied), client.FieldOwner("game")))
	return fmt.Sprintf("apply %s with %s", object.GetName(), encoded)
}

func (g *game) deleteWidget() string {
	object, policy := widget(g.namespace, pick(g, "a", "b")), g.policy()
	g.must(g.c.Delete(g.t.Context(), object, policy))
	return fmt.Sprintf("delete %s in the %s", object.GetName(), policy)
}

func (g *game) spoilPage() string {
	page := kit.ConfigMap(g.namespace, pick(g, "a-0", "b-0"))
	if pick(g, true, false) {
		g.must(g.c.Delete(g.t.Context(), page))
		return "delete " + page.Name
	}
	g.must(g.c.Patch(g.t.Context(), page, client.RawPatch(types.MergePatchType, []byte(`{"data":{"port":"spoilt"}}`))))
	return "edit " + page.Name
}

func (g *game) cascade() string {
	root := g.c.Add(kit.ConfigMap(g.namespace, g.name("root")))
	depth, policy := 1+g.random.IntN(6), pick(g, g.policy(), g.policy(), client.PropagationPolicy(metav1.DeletePropagationOrphan))
	for owner, i := root, 0; i < depth; i++ {
		owner = g.c.Add(&corev1.Secret{ObjectMeta: kit.Meta(g.namespace, g.name("link"))}, owner)
	}
	g.must(g.c.Delete(g.t.Context(), root, policy))
	return fmt.Sprintf("delete a chain of %d with the policy %s", depth, policy)
}

func (g *game) deleteClaim() string {
	g.c.Remove(g.c.Add(kit.Claim(g.namespace, g.name("claim"))))
	return "create and delete a claim"
}

func (g *game) deleteNamespace() string {
	namespace := kit.Namespace(g.name(fmt.Sprintf("of-%s", g.namespace[len(g.namespace)-5:])))
	namespace.Labels = map[string]string{"of": g.namespace}
	g.c.Add(namespace)
	g.c.Add(kit.ConfigMap(namespace.Name, "content"))
	g.c.Remove(namespace)
	return "create and delete a namespace"
}

// somePod returns one of the namespace's pods that is wanted, or else one that does not exist.
func (g *game) somePod(wanted func(corev1.Pod) bool) *corev1.Pod {
	var pods corev1.PodList
	kit.Must(g.t, g.c.List(g.t.Context(), &pods, client.InNamespace(g.namespace)))
	candidates := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool { return !wanted(pod) })
	if len(candidates) == 0 {
		return kit.Pod(g.namespace, "none")
	}
	return ptr.To(pick(g, candidates...))
}

func ofJob(pod corev1.Pod) bool { return pod.Labels["job-name"] != "" }

// deletePod leaves out a Job's pods, which are replaced after ten seconds. That timer is a long one.
func (g *game) deletePod() string {
	pod := g.somePod(func(pod corev1.Pod) bool { return !ofJob(pod) })
	g.must(g.c.Delete(g.t.Context(), pod))
	return "delete pod " + pod.Name
}

func (g *game) steerPod() string {
	pod := g.somePod(func(corev1.Pod) bool { return true })
	state := pick(g, kcmenv.PodReady, kcmenv.PodUnready, kcmenv.PodCrashing, kcmenv.PodExited(0), kcmenv.PodExited(1))
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{"kcmenv/pod-state":%q}}}`, state)
	g.must(g.c.Patch(g.t.Context(), pod, client.RawPatch(types.MergePatchType, patch)))
	return fmt.Sprintf("set pod %s to %s", pod.Name, state)
}

func (g *game) runJob() string {
	job := kit.Job(g.namespace, g.name("job"))
	job.Spec.TTLSecondsAfterFinished = ptr.To(pick[int32](g, 0, 1, 3))
	if pick(g, true, true, false) {
		job.Spec.Template.Annotations = map[string]string{"kcmenv/pod-state": string(kcmenv.PodExited(0))}
	} else {
		job.Spec.ActiveDeadlineSeconds = ptr.To(pick[int64](g, 1, 4))
	}
	g.c.Add(job)
	return "run " + job.Name
}

// crowdOut makes a pod that the scheduler must put back, because its claim comes later or it is too big.
func (g *game) crowdOut() string {
	pod, claim := kit.Pod(g.namespace, g.name("late")), kit.Claim(g.namespace, g.name("late"))
	kit.Mount(&pod.Spec, "data", corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}})
	if pick(g, true, false, false) {
		pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1G")}
		g.tooBig = append(g.tooBig, pod)
	}
	g.c.Add(pod)
	g.c.Add(claim)
	return "create " + pod.Name + " before its claim"
}

// makeRoom deletes the pods that are too big from some namespaces. Settle would otherwise wait out the
// scheduler's back-off in most later rounds, which would hide any other mistake.
func (g *game) makeRoom(namespaces []string) {
	g.tooBig = slices.DeleteFunc(g.tooBig, func(pod *corev1.Pod) bool {
		if !slices.Contains(namespaces, pod.Namespace) {
			return false
		}
		g.c.Remove(pod)
		return true
	})
}
