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

// A crd holds the parts of a CustomResourceDefinition that this package needs.
type crd struct {
	name      string
	uid       types.UID
	groupKind schema.GroupKind
	// served holds the served versions, joined so that the struct is comparable.
	served string
	stored string
	// rejected is set while its names are not accepted, because another CRD has them.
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

// removals holds the time at which each kind's CRD was deleted. The key includes the version, as an
// owner reference does, so a new CRD that serves only other versions does not cancel the removal.
type removals map[schema.GroupVersionKind]time.Time

// crds is the cluster's CustomResourceDefinitions, as last seen.
type crds struct {
	mu      sync.Mutex
	present map[string]crd
	uids    sets.Set[types.UID]
	// removed holds the kinds that went away since the collector last started.
	removed removals
	warmed  map[crd]bool
	// mostWarmed is the largest that warmed has been. Only a new maximum counts as progress, so
	// that CRDs that come and go cannot postpone a time-out for ever.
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

// observe records a CRD's state, and reports whether its kind was added, removed or changed. A new
// CRD counts even before it is established, because its first object can be written before a
// watcher learns that it is.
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

// awaitDiscovery waits until discovery agrees with the CRDs. A starting collector reads discovery
// once, and does not read it again for 30 s.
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

// warm lists each new kind once, so that the API server's cache of it is ready. With a cold cache,
// the server would tell the collector to retry in a second. warm returns a stallError if a
// conversion webhook fails.
func (c *crds) warm(ctx context.Context, client *kube.Client, api kube.API) error {
	var group errgroup.Group
	group.SetLimit(parallelLists)
	present, _ := c.snapshot()
	for _, definition := range present {
		kind, found := api.Find(definition.groupKind)
		if !found || c.isWarmed(definition) && definition.webhook == "" {
			continue
		}
		group.Go(func() error {
			defer c.markWarmed(ctx, definition)
			if definition.webhook != "" {
				return definition.stall(ctx, client, kind)
			}
			_, _ = cachedVersions(ctx, client, kind) // A failure only costs the collector that retry.
			return nil
		})
	}
	return group.Wait()
}

func (c *crds) isWarmed(definition crd) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.warmed[definition]
}

// markWarmed does nothing once ctx has ended, because the list may then not have been sent.
func (c *crds) markWarmed(ctx context.Context, definition crd) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if ctx.Err() != nil || c.present[definition.name] != definition {
		return
	}
	if c.warmed[definition] = true; len(c.warmed) > c.mostWarmed {
		c.mostWarmed = len(c.warmed)
		c.progress.note()
	}
}

func (c *crds) forget(handled removals) {
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.removed, func(kind schema.GroupVersionKind, at time.Time) bool { return handled[kind].Equal(at) })
}
