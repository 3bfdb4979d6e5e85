package kcm

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// discoveryPatience bounds the wait for a CRD that never shows up in discovery.
	discoveryPatience = 5 * time.Second
	parallelLists     = 8
)

// A crd is what matters here of a CustomResourceDefinition.
type crd struct {
	name      string
	uid       types.UID
	groupKind schema.GroupKind
	// served holds the served versions, joined so that the struct is comparable.
	served string
	stored string
	// rejected is set while another CRD has its names.
	rejected bool
	// webhook says where its conversion webhook is, if it has one.
	webhook string
}

func summarize(definition *apiextensionsv1.CustomResourceDefinition) crd {
	spec := definition.Spec
	c := crd{name: definition.Name, uid: definition.UID, groupKind: schema.GroupKind{Group: spec.Group, Kind: spec.Names.Kind}}
	for _, version := range spec.Versions {
		if version.Served {
			c.served += version.Name + " "
		}
		if version.Served && version.Storage {
			c.stored = version.Name
		}
	}
	status := map[apiextensionsv1.CustomResourceDefinitionConditionType]apiextensionsv1.ConditionStatus{}
	for _, condition := range definition.Status.Conditions {
		status[condition.Type] = condition.Status
	}
	c.rejected = status[apiextensionsv1.NamesAccepted] == apiextensionsv1.ConditionFalse && status[apiextensionsv1.Established] != apiextensionsv1.ConditionTrue
	c.webhook = kube.ConversionWebhook(definition)
	return c
}

func (c crd) kinds() []schema.GroupVersionKind {
	var kinds []schema.GroupVersionKind
	for _, version := range strings.Fields(c.served) {
		if !c.rejected {
			kinds = append(kinds, c.groupKind.WithVersion(version))
		}
	}
	return kinds
}

// removals holds when each kind went with its CRD. An owner reference names a
// version, so a successor that serves others does not bring it back.
type removals map[schema.GroupVersionKind]time.Time

// crds is the cluster's CustomResourceDefinitions, as last seen.
type crds struct {
	mu      sync.Mutex
	present map[string]crd
	uids    sets.Set[types.UID]
	// removed holds the kinds that went away since the collector last started.
	removed removals
	warmed  map[crd]bool
	// Only a new mostWarmed is progress, so CRDs that come and go cannot put off a time-out for good.
	mostWarmed int
	progress   *progress
}

func newCRDs(starting *progress) *crds {
	return &crds{present: map[string]crd{}, uids: sets.New[types.UID](), removed: removals{}, warmed: map[crd]bool{}, progress: starting}
}

func (c *crds) has(uid types.UID) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.uids.Has(uid)
}

// observe reports whether a kind has come, gone or changed its versions. A new CRD
// counts at once, because its first object can be written before a watcher hears
// that it is established.
func (c *crds) observe(now crd, gone bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	before := c.present[now.name]
	if gone {
		delete(c.present, now.name)
		c.uids.Delete(now.uid)
		delete(c.warmed, before)
		for _, kind := range now.kinds() {
			c.removed[kind] = time.Now()
		}
		return true
	}
	if c.present[now.name] = now; now != before {
		delete(c.warmed, before)
	}
	c.uids.Insert(now.uid)
	for _, kind := range now.kinds() {
		delete(c.removed, kind)
	}
	return now != before
}

func (c *crds) snapshot() (present []crd, removed removals) {
	c.mu.Lock()
	defer c.mu.Unlock()
	present = slices.DeleteFunc(slices.Collect(maps.Values(c.present)), func(c crd) bool { return c.rejected })
	return present, maps.Clone(c.removed)
}

// awaitDiscovery waits until discovery agrees with the CRDs, because a starting
// collector asks only once in 30 s.
func (c *crds) awaitDiscovery(ctx context.Context, client *kube.Client) (api kube.API) {
	began := time.Now()
	// Only ctx can end the wait, and the caller looks at that.
	_ = kube.Poll(ctx, func() (bool, error) {
		present, removed := c.snapshot()
		if len(present)+len(removed) == 0 {
			return true, nil
		}
		var err error
		if api, err = client.Discover(ctx); err != nil {
			return false, nil //nolint:nilerr // The API server may be restarting.
		}
		lingers := slices.ContainsFunc(slices.Collect(maps.Keys(removed)), api.Serves)
		differs := slices.ContainsFunc(present, func(c crd) bool { return !c.agreesWith(api) })
		return !lingers && !differs || time.Since(began) > discoveryPatience, nil
	})
	return api
}

func (c crd) agreesWith(api kube.API) bool {
	served := strings.Fields(c.served)
	if kind, found := api.Find(c.groupKind); found && !slices.Contains(served, kind.Version) {
		return false
	}
	return !slices.ContainsFunc(served, func(version string) bool { return !api.Serves(c.groupKind.WithVersion(version)) })
}

// warm lists each new kind once, so that the API server has its cache ready and
// does not ask the collector to come back in a second. It returns any stall.
func (c *crds) warm(ctx context.Context, client *kube.Client, api kube.API) error {
	var group errgroup.Group
	group.SetLimit(parallelLists)
	present, _ := c.snapshot()
	for _, definition := range present {
		warmed := c.markWarmed(definition)
		kind, found := api.Find(definition.groupKind)
		if !found || warmed && definition.webhook == "" {
			continue
		}
		group.Go(func() error {
			if definition.webhook != "" {
				return definition.stall(ctx, client, kind)
			}
			_, _ = cachedVersions(ctx, client, kind) // A failure costs only that second.
			return nil
		})
	}
	return group.Wait()
}

// markWarmed reports whether the CRD was marked already.
func (c *crds) markWarmed(definition crd) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.warmed[definition] || c.present[definition.name] != definition {
		return true
	}
	if c.warmed[definition] = true; len(c.warmed) > c.mostWarmed {
		c.mostWarmed = len(c.warmed)
		c.progress.note()
	}
	return false
}

func (c *crds) forget(handled removals) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.removed, func(kind schema.GroupVersionKind, at time.Time) bool { return handled[kind].Equal(at) })
}
