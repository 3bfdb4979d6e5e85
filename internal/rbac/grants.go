package rbac

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// A Grant is an account, and the objects that give it its permissions.
type Grant struct {
	Account   types.NamespacedName
	Manifests []Manifest
}

// A Manifest is an account, a role or a binding, and where it was read.
type Manifest struct {
	Origin string
	Object *unstructured.Unstructured
}

// Grants applies the grants of all the suites on one cluster, and takes them back. Suites often
// apply the same manifests, so an object is taken back only once no grant has it.
type Grants struct {
	client *kube.Client
	// turn keeps one suite from deleting what another has just applied. It guards what follows.
	turn *semaphore.Weighted
	held map[holder]*holding
	// before has each held object as it was before the first grant, or nil if it did not exist.
	before map[ref]*unstructured.Unstructured
}

type holder struct {
	suite   int
	account types.NamespacedName
}

type holding struct {
	objects sets.Set[ref]
	// uid is the account's. Its tokens are valid only while it has that UID.
	uid types.UID
}

// NewGrants returns Grants that have applied nothing yet.
func NewGrants(client *kube.Client) *Grants {
	return &Grants{client: client, turn: semaphore.NewWeighted(1), held: map[holder]*holding{}, before: map[ref]*unstructured.Unstructured{}}
}

func (g *Grants) inTurn(ctx context.Context, do func() error) error {
	if err := g.turn.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for another account's roles to be applied: %w", err)
	}
	defer g.turn.Release(1)
	return do()
}

// Apply applies a grant, creates its account if need be, and returns the manifests' objects. It takes back
// whatever else the suite's last grant to that account had.
func (g *Grants) Apply(ctx context.Context, suite int, grant Grant) (objects []kube.Object, _ error) {
	err := g.inTurn(ctx, func() error {
		key := holder{suite: suite, account: grant.Account}
		if g.held[key] == nil {
			g.held[key] = &holding{objects: sets.New[ref]()}
		}
		h := g.held[key]
		wanted := sets.New(accountRef(grant.Account))
		for _, m := range grant.Manifests {
			wanted.Insert(refOf(m.Object))
			objects = append(objects, refOf(m.Object).object())
		}
		if err := g.hold(ctx, h, wanted); err != nil {
			return err
		}
		for _, m := range grant.Manifests {
			if err := apply(ctx, g.client, m.Object); err != nil {
				return fmt.Errorf("%s: %w", m.Origin, printable.Error(err))
			}
		}
		uid, err := ensureAccount(ctx, g.client, grant.Account)
		if err != nil {
			return fmt.Errorf("create account %s: %w", grant.Account, err)
		}
		h.uid = uid
		return g.takeBack(ctx, g.release(h, h.objects.Difference(wanted)))
	})
	return objects, err
}

func objectsOf(refs sets.Set[ref]) (objects []kube.Object) {
	for r := range refs {
		objects = append(objects, r.object())
	}
	return objects
}

// hold adds objects to a holding, before they are applied.
func (g *Grants) hold(ctx context.Context, h *holding, objects sets.Set[ref]) error {
	for r := range objects {
		if _, held := g.before[r]; !held {
			before, err := g.client.Whole(r.object()).Get(ctx, r.name, metav1.GetOptions{})
			if err != nil && !apierrors.IsNotFound(err) {
				return fmt.Errorf("read %s: %w", r.object(), printable.Error(err))
			}
			g.before[r] = before
		}
		h.objects.Insert(r)
	}
	return nil
}

// release removes objects from a holding. It returns those that no grant has any more, as they were before.
func (g *Grants) release(h *holding, objects sets.Set[ref]) map[ref]*unstructured.Unstructured {
	h.objects = h.objects.Difference(objects)
	for _, other := range g.held {
		objects = objects.Difference(other.objects)
	}
	released := map[ref]*unstructured.Unstructured{}
	for r := range objects {
		released[r] = g.before[r]
		delete(g.before, r)
	}
	return released
}

func (g *Grants) takeBack(ctx context.Context, released map[ref]*unstructured.Unstructured) error {
	var errs []error
	for r, before := range released {
		if err := putBack(ctx, g.client, r, before); err != nil {
			errs = append(errs, fmt.Errorf("take back %s: %w", r.object(), printable.Error(err)))
		}
	}
	return errors.Join(errs...)
}

// Revoke takes back all of a suite's grants, and returns the objects that it has deleted or changed.
// Their namespaces stay, because tests may have put other objects there.
func (g *Grants) Revoke(ctx context.Context, suite int) (objects []kube.Object, _ error) {
	err := g.inTurn(ctx, func() error {
		released := map[ref]*unstructured.Unstructured{}
		for key, h := range g.held {
			if key.suite == suite {
				maps.Copy(released, g.release(h, h.objects))
				delete(g.held, key)
			}
		}
		objects = objectsOf(sets.KeySet(released))
		return g.takeBack(ctx, released)
	})
	return objects, err
}

// ForgetLapsed forgets the grants of a suite whose accounts have been deleted, which has made their
// tokens invalid. It returns those accounts, and leaves the grants' other objects where they are.
func (g *Grants) ForgetLapsed(ctx context.Context, suite int) (accounts []types.NamespacedName, _ error) {
	err := g.inTurn(ctx, func() error {
		for key, h := range g.held {
			if key.suite != suite {
				continue
			}
			lapsed, err := g.hasLapsed(ctx, key.account, h.uid)
			if err != nil {
				return fmt.Errorf("read account %s: %w", key.account, err)
			}
			if lapsed {
				g.release(h, h.objects)
				delete(g.held, key)
				accounts = append(accounts, key.account)
			}
		}
		return nil
	})
	return accounts, err
}

func (g *Grants) hasLapsed(ctx context.Context, account types.NamespacedName, uid types.UID) (bool, error) {
	found, exists, err := g.client.Get(ctx, accountRef(account).kind, account.Namespace, account.Name, uid)
	if !exists || found.Terminating() {
		return true, err
	}
	namespace, exists, err := g.client.Get(ctx, kube.NamespaceKind(), "", account.Namespace, "")
	return !exists || namespace.Terminating(), err
}
