package kcmenv

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/rbac"
)

// ServiceAccountConfig returns a config that authenticates as a service account, so that an
// operator can run with the permissions that it has in production. The config holds a real
// token, which is valid for a week.
//
// manifests are files or folders of YAML or JSON, such as kubebuilder's config/rbac.
// ServiceAccountConfig applies the service accounts, roles and bindings in them, and puts
// objects that have no namespace into the account's namespace. It creates that namespace
// and the account if they are missing, and returns once the permissions are in effect.
//
// If a manifest is malformed, or if none of them binds a role to the account, nothing is
// applied. With no manifests, the account has whatever roles the test has bound to it.
//
// The config keeps working after Reset, unless the account has been deleted. A later call for the
// same account replaces what the earlier one applied.
func (e *Environment) ServiceAccountConfig(ctx context.Context, account types.NamespacedName, manifests ...string) (*rest.Config, error) {
	c, err := e.running()
	if err != nil {
		return nil, err
	}
	return c.AccountConfig(ctx, account, manifests)
}

// Denials returns each distinct request that RBAC has refused since Start, oldest first,
// whichever process made it. It leaves out the control plane's own requests, and requests
// that admission refused.
//
// Denials are read from the API server's audit log. So Denials returns an error on a
// cluster that kcmenv did not start, if you have set the API server's audit flags, or if
// part of the audit log was lost because the temporary folder was full.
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

// A Denial is a request that RBAC refused. For a non-resource URL, such as "/metrics",
// Resource holds the path.
type Denial struct{ User, Verb, Group, Resource, Subresource, Namespace, Name string }

// String returns a sentence that ends with the rule that would allow the request.
func (d Denial) String() string { return rbac.Denial(d).String() }
