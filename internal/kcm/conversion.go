package kcm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// conversionPatience is how long a conversion webhook may take to answer.
const conversionPatience = 3 * time.Second

// A stallError reports a conversion webhook that keeps a kind from being listed.
type stallError struct {
	crd crd
	err error
	// bug is set if the API server may not recover along with the webhook.
	bug string
}

func (e stallError) Error() string {
	text := fmt.Sprintf("CRD %s cannot be listed, because its conversion webhook at %s fails (%v); "+
		"serve the webhook, or %s", e.crd.name, e.crd.webhook, e.err, cure.DropVersions)
	if e.bug != "" {
		text += ". Also, " + e.bug
	}
	return text
}

// stall returns a stallError if the kind's conversion webhook holds the collector up.
//
// When a conversion fails, the API server's cache of that version falls behind, and reports no
// error for 30 s. Comparing it with the cache of the stored version shows the failure at once, and
// sends a healthy webhook no calls beyond those that the test caused.
func (c crd) stall(ctx context.Context, client *kube.Client, kind kube.Kind) error {
	storedKind := kind
	storedKind.Version = cmp.Or(c.stored, kind.Version)
	stored, _ := cachedVersions(ctx, client, storedKind)
	preferred, err := cachedVersions(ctx, client, kind)
	if err == nil && maps.Equal(stored, preferred) {
		return nil
	}

	patient, cancel := context.WithTimeout(ctx, conversionPatience)
	defer cancel()
	err = nil
	for key, resourceVersion := range stored {
		// Reading one object bypasses the cache, and so gives the webhook's own error.
		if preferred[key] != resourceVersion {
			_, _, err = client.Get(patient, kind, key.Namespace, key.Name, "")
			break
		}
	}
	if err == nil {
		for _, failed := range client.List(patient, []kube.Kind{kind}, "").Failed {
			err = failed.Err
		}
	}
	// An API server that answers nothing at all is not the webhook's fault.
	if err != nil && kube.BlamesConversion(err) && client.Responds(ctx, conversionCheck) {
		return stallError{crd: c, err: err, bug: client.CacheBug(ctx)}
	}
	return nil
}

// cachedVersions returns each object's resource version, as the API server's cache has it.
func cachedVersions(ctx context.Context, client *kube.Client, kind kube.Kind) (map[types.NamespacedName]string, error) {
	ctx, cancel := context.WithTimeout(ctx, conversionCheck)
	defer cancel()
	// Setting a limit makes the API server bypass a cold cache instead of waiting for it.
	list, err := client.Metadata.Resource(kind.GroupVersionResource).List(ctx, metav1.ListOptions{ResourceVersion: "0", Limit: math.MaxInt32})
	if err != nil {
		return nil, err
	}
	versions := map[types.NamespacedName]string{}
	for _, item := range list.Items {
		versions[types.NamespacedName{Namespace: item.Namespace, Name: item.Name}] = item.ResourceVersion
	}
	return versions, nil
}
