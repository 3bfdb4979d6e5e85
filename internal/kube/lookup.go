package kube

import (
	"context"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery/cached/memory"
	"k8s.io/client-go/restmapper"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// Lookup finds an object by what a person types. As for kubectl, kind may be a plural,
// a singular or a short name, with or without a version and a group.
func (c *Client) Lookup(ctx context.Context, kind, namespace, name string) (Object, error) {
	api, err := c.Discover(ctx)
	if err != nil {
		return Object{}, err
	}
	discovery, err := c.discovery(c.transport(ctx))
	if err != nil {
		return Object{}, err
	}
	cached := memory.NewMemCacheClient(discovery)
	mapper := restmapper.NewShortcutExpander(restmapper.NewDeferredDiscoveryRESTMapper(cached), cached, nil)
	versioned, resource := schema.ParseResourceArg(strings.ToLower(kind))
	gvk, err := mapper.KindFor(resource.WithVersion(""))
	if err != nil && versioned != nil {
		gvk, err = mapper.KindFor(*versioned)
	}
	found, served := api.Find(gvk.GroupKind())
	if err != nil && !meta.IsNoMatchError(err) {
		return Object{}, fmt.Errorf("find the kind %q: %w", kind, err)
	} else if !served {
		return Object{}, fmt.Errorf("the API server serves no kind %q; \"kubectl api-resources\" lists them", kind)
	}
	o, exists, err := c.Get(ctx, found, namespace, name, "")
	switch {
	case err != nil && strings.Contains(err.Error(), "conversion webhook"):
		return Object{}, fmt.Errorf("read %s %s: %w; is the CRD's conversion webhook being served?", found.Name, printable.Name(name), printable.Error(err))
	case err != nil:
		return Object{}, fmt.Errorf("read %s %s: %w", found.Name, printable.Name(name), printable.Error(err))
	case !exists && found.Namespaced:
		return Object{}, fmt.Errorf("there is no %s %q in namespace %q; give another with -n", found.Name, name, namespace)
	case !exists:
		return Object{}, fmt.Errorf("there is no %s %q", found.Name, name)
	}
	return o, nil
}
