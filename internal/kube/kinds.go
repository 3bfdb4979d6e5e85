package kube

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// CRDResource is the resource of CustomResourceDefinitions, as Kind.Is takes it.
const CRDResource = "customresourcedefinitions.apiextensions.k8s.io"

// A Kind is one kind of object, at the version that the server prefers.
type Kind struct {
	schema.GroupVersionResource
	Name       string
	Namespaced bool
	// Deletable is set if its objects can be listed and deleted.
	Deletable bool
}

// GroupKind returns what identifies the kind in an owner reference.
func (k Kind) GroupKind() schema.GroupKind { return schema.GroupKind{Group: k.Group, Kind: k.Name} }

// Is reports whether k is the given resource, such as "pods" or "roles.rbac.authorization.k8s.io".
func (k Kind) Is(resource string) bool {
	return k.GroupResource() == schema.ParseGroupResource(resource)
}

// listedIn reports whether a listing of a namespace, or of the cluster for "", covers the kind.
func (k Kind) listedIn(namespace string) bool {
	return k.Deletable && (k.Namespaced || namespace == "")
}

// Core returns a kind of the core group, which needs no discovery.
func Core(name string, namespaced bool) Kind {
	resource := schema.GroupVersionResource{Version: "v1", Resource: strings.ToLower(name) + "s"}
	return Kind{GroupVersionResource: resource, Name: name, Namespaced: namespaced, Deletable: true}
}

// NamespaceKind returns the kind of namespaces.
func NamespaceKind() Kind { return Core("Namespace", false) }

// PodKind returns the kind of pods.
func PodKind() Kind { return Core("Pod", true) }

// CRDKind returns the kind of CustomResourceDefinitions.
func CRDKind() Kind {
	return Kind{GroupVersionResource: apiextensionsv1.SchemeGroupVersion.WithResource("customresourcedefinitions"), Name: "CustomResourceDefinition", Deletable: true}
}

// API is what a server serves.
type API struct {
	Kinds []Kind
	// Unavailable holds the groups whose kinds are unknown because their server is down.
	Unavailable []schema.GroupVersion

	served map[schema.GroupVersionKind]bool
}

// Find returns a kind by its group and name.
func (a API) Find(groupKind schema.GroupKind) (Kind, bool) {
	i := slices.IndexFunc(a.Kinds, func(k Kind) bool { return k.GroupKind() == groupKind })
	if i < 0 {
		return Kind{}, false
	}
	return a.Kinds[i], true
}

// Serves reports whether a kind is served at a particular version.
func (a API) Serves(gvk schema.GroupVersionKind) bool { return a.served[gvk] }

// transport returns a transport whose requests end with ctx. The discovery client needs it, because
// its methods take no context.
func (c *Client) transport(ctx context.Context) http.RoundTripper {
	return WithContext(ctx, cmp.Or(c.http.Transport, http.DefaultTransport))
}

func (c *Client) discovery(transport http.RoundTripper) (*discovery.DiscoveryClient, error) {
	return discovery.NewDiscoveryClientForConfigAndClient(c.config, &http.Client{Transport: transport})
}

// Version asks the server for its version.
func (c *Client) Version(ctx context.Context) (*version.Info, error) {
	client, err := c.discovery(c.transport(ctx))
	if err != nil {
		return nil, err
	}
	return client.ServerVersion()
}

func (c *Client) discoverThrough(transport http.RoundTripper) (API, error) {
	client, err := c.discovery(transport)
	if err != nil {
		return API{}, err
	}
	groups, lists, err := client.ServerGroupsAndResources()
	failed, partial := discovery.GroupDiscoveryFailedErrorGroups(err)
	if err != nil && !partial {
		return API{}, fmt.Errorf("discover the API: %w", err)
	}
	api := API{served: map[schema.GroupVersionKind]bool{}}
	for groupVersion := range failed {
		api.Unavailable = append(api.Unavailable, groupVersion)
	}
	slices.SortFunc(api.Unavailable, func(a, b schema.GroupVersion) int { return strings.Compare(a.String(), b.String()) })

	resources := map[string][]metav1.APIResource{}
	for _, list := range lists {
		resources[list.GroupVersion] = list.APIResources
	}
	seen := map[schema.GroupResource]bool{}
	for _, group := range groups {
		for _, v := range append([]metav1.GroupVersionForDiscovery{group.PreferredVersion}, group.Versions...) {
			for _, resource := range resources[v.GroupVersion] {
				if strings.Contains(resource.Name, "/") {
					continue
				}
				kind := Kind{
					GroupVersionResource: schema.GroupVersionResource{Group: group.Name, Version: v.Version, Resource: resource.Name},
					Name:                 resource.Kind,
					Namespaced:           resource.Namespaced,
					Deletable:            slices.Contains(resource.Verbs, "list") && slices.Contains(resource.Verbs, "delete"),
				}
				api.served[kind.GroupKind().WithVersion(v.Version)] = true
				if !seen[kind.GroupResource()] {
					seen[kind.GroupResource()] = true
					api.Kinds = append(api.Kinds, kind)
				}
			}
		}
	}
	return api, nil
}

// CustomKind looks a resource's kind up in its CRD, because the API server serves a new kind
// a moment before discovery lists it. It reports false if there is no such CRD, or none of
// its versions is served.
func (c *Client) CustomKind(ctx context.Context, resource schema.GroupResource) (Kind, bool, error) {
	if !strings.Contains(resource.Group, ".") {
		return Kind{}, false, nil
	}
	crd, err := c.Extensions.ApiextensionsV1().CustomResourceDefinitions().Get(ctx, resource.String(), metav1.GetOptions{})
	if err != nil {
		return Kind{}, false, client.IgnoreNotFound(err)
	}
	kind := KindOf(crd)
	return kind, kind.Version != "", nil
}

// KindOf returns the kind that a CRD defines. Its version is the first that is served, or "".
func KindOf(crd *apiextensionsv1.CustomResourceDefinition) Kind {
	kind := Kind{Name: crd.Spec.Names.Kind, Namespaced: crd.Spec.Scope == apiextensionsv1.NamespaceScoped, Deletable: true}
	kind.Group, kind.Resource = crd.Spec.Group, crd.Spec.Names.Plural
	for _, version := range crd.Spec.Versions {
		if version.Served {
			kind.Version = cmp.Or(kind.Version, version.Name)
		}
	}
	return kind
}
