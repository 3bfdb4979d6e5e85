package cluster

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// crdPoll replaces envtest's 100 ms, most of which would be spent idle.
const crdPoll = 10 * time.Millisecond

// install has envtest install the CRDs and webhooks and fill in the remaining
// fields, which is all that its Start does for an existing cluster.
func (c *Cluster) install(ctx context.Context) error {
	if err := c.awaitDefaultNamespace(ctx); err != nil {
		return err
	}
	env := c.env
	config, existing, poll := env.Config, env.UseExistingCluster, env.CRDInstallOptions.PollInterval
	defer func() {
		env.Config, env.UseExistingCluster, env.CRDInstallOptions.PollInterval = config, existing, poll
	}()

	// envtest takes no context and makes its certificate folder along the way.
	// Its requests are the only chance to act on either before it returns.
	var mu sync.Mutex
	certDir, hooked := env.WebhookInstallOptions.LocalServingCertDir, rest.CopyConfig(config)
	catchUp := func() {
		mu.Lock()
		defer mu.Unlock()
		if made := env.WebhookInstallOptions.LocalServingCertDir; made != certDir && made != "" {
			certDir = made
			c.guard.Adopt(made)
		}
		if ctx.Err() != nil {
			// Its wait for CRDs ignores failed requests, but not an unusable config.
			hooked.Host = "https://cancelled start"
		}
	}
	defer catchUp()
	hooked.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return kube.RoundTripperFunc(func(request *http.Request) (*http.Response, error) {
			catchUp()
			return kube.WithContext(ctx, next).RoundTrip(request)
		})
	})

	env.Config, env.UseExistingCluster = hooked, ptr.To(true)
	if !c.settings.existing {
		env.CRDInstallOptions.PollInterval = cmp.Or(poll, crdPoll)
	}
	c.installing = true
	_, err := env.Start()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// awaitDefaultNamespace does first, and more promptly, what envtest would do
// while hiding the reason for a failure.
func (c *Cluster) awaitDefaultNamespace(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.settings.startTimeout)
	defer cancel()
	err := kube.Poll(ctx, func() (bool, error) {
		_, exists, err := c.client.Get(ctx, kube.NamespaceKind(), "", metav1.NamespaceDefault, "")
		return exists, err
	})
	if err != nil {
		return fmt.Errorf("wait for the default namespace: %w", err)
	}
	return nil
}
