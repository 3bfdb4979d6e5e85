package rbac

import (
	"context"
	"fmt"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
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
	for _, m := range manifests {
		if err := r.apply(ctx, m); err != nil {
			return nil, fmt.Errorf("%s: %w", m.origin, printable.Error(err))
		}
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
	if err := r.Client.EnsureNamespace(ctx, r.Account.Namespace); err != nil {
		return "", err
	}
	accounts := r.Client.CoreV1().ServiceAccounts(r.Account.Namespace)
	_, err := accounts.Get(ctx, r.Account.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: r.Account.Name}}, metav1.CreateOptions{})
	}
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return "", err
	}
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: ptr.To(int64(tokenLifetime.Seconds()))}}
	request, err = accounts.CreateToken(ctx, r.Account.Name, request, metav1.CreateOptions{})
	if err != nil {
		return "", err
	}
	return request.Status.Token, nil
}
