package kcmenv

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

// ServiceAccountConfig returns a config with a real token of the account, good
// for a week, so that an operator runs with the grants that it has in production.
//
// It applies the accounts, roles and bindings in manifests, which are files or
// folders of YAML or JSON, such as kubebuilder's config/rbac. Objects without a
// namespace go into the account's. It creates the namespace and the account if
// they are missing, and returns once the grants are in force. If a manifest is
// malformed, or none binds the account, nothing is applied. With no manifests, the
// account has whatever the test has bound to it.
func (e *Environment) ServiceAccountConfig(ctx context.Context, account types.NamespacedName, manifests ...string) (*rest.Config, error) {
	c, err := e.running()
	if err != nil {
		return nil, err
	}
	return c.AccountConfig(ctx, account, manifests)
}

// Denials returns each distinct request that RBAC has refused since Start, from
// any process, oldest first. It leaves out the control plane's own, and refusals by
// admission. It returns an error where denials cannot be observed: on a cluster that kcmenv
// did not start, when the API server's audit flags are set, or when a full temporary
// folder has cost it part of its audit log.
func (e *Environment) Denials() ([]Denial, error) {
	c, err := e.running()
	if err != nil {
		return nil, err
	}
	observed, err := c.Denials()
	var denials []Denial
	for _, denial := range observed {
		denials = append(denials, Denial(denial))
	}
	return denials, err
}

// A Denial is a request that RBAC refused. For a URL that is no resource, such as
// "/metrics", Resource holds the path.
type Denial struct{ User, Verb, Group, Resource, Subresource, Namespace, Name string }

// String returns a sentence that ends with the rule that would allow the request.
func (d Denial) String() string { return audit.Denial(d).String() }
