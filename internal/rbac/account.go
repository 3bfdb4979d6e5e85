package rbac

import (
	"context"
	"fmt"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// tokenLifetime matches the lifetime of envtest's own certificates.
const tokenLifetime = 7 * 24 * time.Hour

// A Request asks for a config that acts as a service account.
type Request struct {
	Account   types.NamespacedName
	Manifests []string

	// Client and Config are an administrator's.
	Client *kube.Client
	Config *rest.Config
	// Aggregates is set if a controller fills in aggregated ClusterRoles.
	Aggregates bool
	// Grant has the objects applied, by whoever is to revoke them later.
	Grant func(context.Context, Grant) error
}

// AccountConfig applies the manifests, and returns the config once they are in force.
func (r Request) AccountConfig(ctx context.Context) (*rest.Config, error) {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	if problems := append(validation.ValidateNamespaceName(r.Account.Namespace, false), validation.ValidateServiceAccountName(r.Account.Name, false)...); len(problems) > 0 {
		return nil, fmt.Errorf("account %q needs a valid namespace and name: %s", r.Account, strings.Join(problems, "; "))
	}
	manifests, err := readManifests(r.Manifests)
	if err != nil {
		return nil, err
	}
	for _, m := range manifests {
		m.settle(r.Account.Namespace)
	}
	if len(r.Manifests) > 0 {
		if err := r.check(ctx, manifests); err != nil {
			return nil, fmt.Errorf("%w; nothing was applied", err)
		}
	}
	grant := Grant{Account: r.Account}
	for _, m := range manifests {
		content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(m.object)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", m.origin, err)
		}
		grant.Manifests = append(grant.Manifests, Manifest{Origin: m.origin, Object: &unstructured.Unstructured{Object: content}})
	}
	if err := r.Grant(ctx, grant); err != nil {
		return nil, err
	}
	token, err := r.token(ctx)
	if err != nil {
		return nil, fmt.Errorf("log in as account %s: %w", r.Account, err)
	}
	config := rest.AnonymousClientConfig(r.Config)
	config.BearerToken = token
	asAccount, err := kube.NewClient(config)
	if err != nil {
		return nil, err
	}
	defer asAccount.Close()
	if err := r.awaitGrants(ctx, asAccount); err != nil {
		return nil, err
	}
	return config, nil
}

func (r Request) token(ctx context.Context) (string, error) {
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: ptr.To(int64(tokenLifetime.Seconds()))}}
	request, err := r.Client.CoreV1().ServiceAccounts(r.Account.Namespace).CreateToken(ctx, r.Account.Name, request, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return request.Status.Token, nil
}
