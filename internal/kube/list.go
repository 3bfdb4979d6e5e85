package kube

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// listTimeout keeps a webhook that never answers from holding up every other kind.
	listTimeout = 10 * time.Second
	// Setting a limit makes the API server bypass a cold or broken cache. Without one, it
	// answers "retry in a second", which also hides the cause.
	noLimit = math.MaxInt32
)

// A Listing is the objects of many kinds.
type Listing struct {
	Objects []Object
	// Failed holds the kinds that could not be listed.
	Failed []ListError
}

// A ListError is why a kind could not be listed.
type ListError struct {
	Kind Kind
	Err  error
}

func (e ListError) Error() string {
	return fmt.Sprintf("%s cannot be listed: %v", e.Kind.GroupResource(), printable.Error(e.Err))
}

// List lists those of the kinds that are deletable, in one namespace or, for "", in the whole
// cluster. An object that is served as two kinds, as events are, appears once.
func (c *Client) List(ctx context.Context, kinds []Kind, namespace string) Listing {
	lists := make([][]metav1.PartialObjectMetadata, len(kinds))
	failed := listEach(ctx, kinds, namespace, func(ctx context.Context, i int) error {
		list, err := c.resource(kinds[i], namespace).List(ctx, metav1.ListOptions{Limit: noLimit})
		if err == nil {
			lists[i] = list.Items
		}
		return err
	})
	listing := Listing{Failed: failed}
	seen := sets.New[types.UID]()
	for i, kind := range kinds {
		for _, item := range lists[i] {
			if !seen.Has(item.UID) {
				seen.Insert(item.UID)
				listing.Objects = append(listing.Objects, Object{Kind: kind, ObjectMeta: item.ObjectMeta})
			}
		}
	}
	return listing
}

// ListJSON is like List for the whole cluster, but returns each kind's list of whole objects as the
// API server sent it. That of a kind that was not listed is nil.
func (c *Client) ListJSON(ctx context.Context, kinds []Kind) ([][]byte, []ListError) {
	lists := make([][]byte, len(kinds))
	failed := listEach(ctx, kinds, "", func(ctx context.Context, i int) error {
		root := "/apis"
		if kinds[i].Group == "" {
			root = "/api"
		}
		list, err := c.Discovery().RESTClient().Get().
			AbsPath(root, kinds[i].Group, kinds[i].Version, kinds[i].Resource).
			Param("limit", strconv.Itoa(noLimit)).
			SetHeader("Accept", "application/json").
			SetHeader("Accept-Encoding", "identity").
			DoRaw(ctx)
		if err == nil {
			lists[i] = list
		}
		return err
	})
	return lists, failed
}

// listEach calls list with the index of each kind that a listing covers, for many at once.
func listEach(ctx context.Context, kinds []Kind, namespace string, list func(ctx context.Context, i int) error) (failed []ListError) {
	errs := make([]error, len(kinds))
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	for i, kind := range kinds {
		if !kind.listedIn(namespace) {
			continue
		}
		group.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, listTimeout)
			defer cancel()
			errs[i] = client.IgnoreNotFound(list(ctx, i))
			return nil
		})
	}
	_ = group.Wait() // The errors are in errs.
	for i, err := range errs {
		if err != nil {
			failed = append(failed, ListError{Kind: kinds[i], Err: err})
		}
	}
	return failed
}
