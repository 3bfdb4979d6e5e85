package sweep

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A Baseline is what Reset makes a cluster match: the objects that existed at some moment, as
// they were then.
type Baseline struct {
	// An object of an unlisted kind is kept if it was created no later than taken.
	unlisted sets.Set[schema.GroupResource]
	taken    time.Time
	// launched is set if the Baseline came from TakeLaunchersBaseline.
	launched bool

	mu sync.Mutex
	// lists holds the API server's answers until the entries are first needed, so that Start does
	// not pay for decoding them.
	lists   map[kube.Kind][]byte
	entries entries
	pins    []pin
	// names has the name of each UID that an entry has ever had.
	names map[types.UID]name
	// matched is when the cluster last held nothing but the baseline and the watched objects, such as
	// those that controllers had made for it. Reset needs to look only at those, and at what has
	// been written since.
	matched time.Time
	watched []kube.Object
	// unsettled is set from when a Reset begins until one succeeds. What a failed one had found is lost.
	unsettled bool
}

// A name identifies an object across deletions, and whatever version it is read at.
type name struct {
	resource schema.GroupResource
	types.NamespacedName
}

func nameOf(o kube.Object) name {
	return name{resource: o.Kind.GroupResource(), NamespacedName: types.NamespacedName{Namespace: o.Namespace, Name: o.Name}}
}

func namespaceName(namespace string) name {
	return nameOf(kube.Named(kube.NamespaceKind(), "", namespace))
}

// An entry is one object of a Baseline. Its resource version is the last that needed no undoing.
type entry struct {
	kube.Object
	// content is the whole object. Without it, the object is kept if it exists, but never restored.
	content json.RawMessage
}

type entries map[name]entry

func newEntry(kind kube.Kind, content json.RawMessage) (entry, error) {
	var object struct{ Metadata metav1.ObjectMeta }
	if err := json.Unmarshal(content, &object); err != nil {
		return entry{}, fmt.Errorf("decode a %s: %w", kind.Name, err)
	}
	e := entry{Object: kube.Object{Kind: kind, ObjectMeta: object.Metadata}, content: content}
	if e.Terminating() || isEvent(e.Object) {
		e.content = nil
	}
	return e, nil
}

// comesBack reports whether Reset creates the object again if it is missing.
func (e entry) comesBack() bool { return e.content != nil && !isReplaceable(e.Object) }

// TakeBaseline returns a Baseline of every object that exists now.
func TakeBaseline(ctx context.Context, client *kube.Client) (*Baseline, error) {
	return takeBaseline(ctx, client, func(kube.Kind) bool { return true })
}

// TakeLaunchersBaseline returns the baseline for a cluster that another launcher, such as plain
// envtest, sets up. There is no way to tell when the launcher has finished installing things. So
// this baseline has what the control plane made, and keeps every CRD and webhook configuration as it is.
func TakeLaunchersBaseline(ctx context.Context, client *kube.Client) (*Baseline, error) {
	b, err := takeBaseline(ctx, client, hasBuiltInObjects)
	if err != nil {
		return nil, err
	}
	b.launched, b.matched = true, time.Time{}
	clear(b.unlisted)
	return b, nil
}

func takeBaseline(ctx context.Context, client *kube.Client, wanted func(kube.Kind) bool) (*Baseline, error) {
	b := newBaseline()
	api, err := client.Discover(ctx)
	if err != nil {
		return nil, err
	}
	kinds := slices.DeleteFunc(api.Kinds, func(kind kube.Kind) bool { return !wanted(kind) })
	lists, failures := client.ListJSON(ctx, kinds)
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	b.taken = time.Now()
	for i, list := range lists {
		if list != nil {
			b.lists[kinds[i]] = list
		}
	}
	for _, failed := range failures {
		b.unlisted.Insert(failed.Kind.GroupResource())
	}
	return b, nil
}

// Relist has a new baseline hold some resources as they are now.
func (b *Baseline) Relist(ctx context.Context, client *kube.Client, resources ...string) error {
	b.mu.Lock()
	kinds := slices.DeleteFunc(slices.Collect(maps.Keys(b.lists)), func(kind kube.Kind) bool { return !slices.ContainsFunc(resources, kind.Is) })
	b.mu.Unlock()
	lists, failures := client.ListJSON(ctx, kinds)
	if len(failures) > 0 {
		return failures[0]
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for i, list := range lists {
		b.lists[kinds[i]] = list
	}
	return ctx.Err()
}

func newBaseline() *Baseline {
	return &Baseline{
		unlisted: sets.New[schema.GroupResource](), lists: map[kube.Kind][]byte{},
		entries: entries{}, names: map[types.UID]name{}, matched: time.Now(),
	}
}

// decode turns the lists into entries, unless that has been done. The caller must hold b.mu.
func (b *Baseline) decode() error {
	if len(b.lists) == 0 {
		return nil
	}
	for kind, encoded := range b.lists {
		var list struct{ Items []json.RawMessage }
		if err := json.Unmarshal(encoded, &list); err != nil {
			return fmt.Errorf("decode the list of %s: %w", kind.GroupResource(), err)
		}
		for _, item := range list.Items {
			e, err := newEntry(kind, item)
			if err != nil {
				return err
			}
			if !b.launched || isBuiltIn(e.Object) {
				b.add(b.entries, e)
			}
		}
	}
	clear(b.lists)
	// What was on its way out with its namespace must not be brought back.
	for key, e := range b.entries {
		if e.Namespace != "" && b.entries[namespaceName(e.Namespace)].content == nil {
			e.content = nil
			b.entries[key] = e
		}
	}
	return nil
}

func (b *Baseline) add(to entries, e entry) {
	to[nameOf(e.Object)] = e
	b.names[e.UID] = nameOf(e.Object)
}

// current returns a copy of the entries, with the pinned ones in place of any others of their names.
func (b *Baseline) current() (entries, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	err := b.decode()
	all := maps.Clone(b.entries)
	for _, p := range b.pins {
		maps.Copy(all, p.entries)
	}
	return all, err
}

// update replaces the entry of e's name, if there is one, and any copies of it under that.
func (b *Baseline) update(e entry) {
	b.mu.Lock()
	defer b.mu.Unlock()
	layers := []entries{b.entries}
	for _, p := range b.pins {
		layers = append(layers, p.entries)
	}
	var top json.RawMessage
	found := false
	for _, layer := range slices.Backward(layers) {
		if old, has := layer[nameOf(e.Object)]; has && (!found || bytes.Equal(old.content, top)) {
			top, found = old.content, true
			b.add(layer, e)
		}
	}
}

// nameOfUID returns the name of the entry that has or had a UID.
func (b *Baseline) nameOfUID(uid types.UID) (name, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	key, known := b.names[uid]
	return key, known
}

// Retake has the baseline hold those of some objects that it has as they are now, or not at all.
func (b *Baseline) Retake(ctx context.Context, client *kube.Client, objects []kube.Object) error {
	held, err := b.current()
	if err != nil {
		return err
	}
	return kube.ForEach(objects, func(o kube.Object) error {
		e, known := held[nameOf(o)]
		if !known {
			return nil
		}
		now, err := readEntry(ctx, client, e.Object, false)
		if apierrors.IsNotFound(err) {
			now, err = entry{Object: e.Object}, nil
		}
		if err == nil {
			b.update(now)
		}
		return err
	})
}

// beginReset returns a tracker of what may differ from the baseline.
func (b *Baseline) beginReset(s *Sweeper) tracker {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := tracker{Sweeper: s, since: b.matched, watched: slices.Clone(b.watched), suspicious: b.unsettled}
	b.unsettled = true
	return t
}

func (b *Baseline) noteMatch(at time.Time, watched []kube.Object) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.matched, b.watched, b.unsettled = at, watched, false
}
