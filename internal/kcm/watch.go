package kcm

import (
	"context"
	"slices"
	"sync"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A crdObserver is told of each new state of a CRD, and of its last state once it is gone.
type crdObserver func(crd *apiextensionsv1.CustomResourceDefinition, gone bool)

// A crdWatch follows the CRDs for an observer that may come and go. A watch for each user would have
// every schema sent and decoded again, and those can take many megabytes.
type crdWatch struct {
	// listed is closed once the CRDs have been listed, or that has been refused.
	listed chan struct{}

	mu sync.Mutex
	// refusal is set if the latest list was refused.
	refusal error
	// present holds the CRDs without their schemas.
	present  map[types.UID]*apiextensionsv1.CustomResourceDefinition
	observer crdObserver
}

func newCRDWatch() *crdWatch {
	return &crdWatch{listed: make(chan struct{}), present: map[types.UID]*apiextensionsv1.CustomResourceDefinition{}}
}

// run follows the CRDs until ctx ends. After the observer, it gives owner the whole CRD, which
// that may keep and change the status of.
func (w *crdWatch) run(ctx context.Context, client *kube.Client, owner crdObserver) {
	var once sync.Once
	changed := func(crd *apiextensionsv1.CustomResourceDefinition, gone bool) {
		whole := *crd
		whole.Status = *crd.Status.DeepCopy()
		// Follow keeps the object too.
		crd.Annotations, crd.Spec.Versions = nil, slices.Clone(crd.Spec.Versions)
		for i := range crd.Spec.Versions {
			crd.Spec.Versions[i].Schema = nil
		}
		w.note(crd, gone)
		owner(&whole, gone)
	}
	kube.Follow(ctx, client.Extensions.ApiextensionsV1().CustomResourceDefinitions(), changed, func(err error) {
		if err != nil && !kube.Refused(err) {
			return
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.refusal = err
		once.Do(func() { close(w.listed) })
	})
}

func (w *crdWatch) note(crd *apiextensionsv1.CustomResourceDefinition, gone bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.present[crd.UID] = crd
	if gone {
		delete(w.present, crd.UID)
	}
	if w.observer != nil {
		w.observer(crd, gone)
	}
}

// subscribe tells observer of the CRDs that exist, and from then on of each change, until unsubscribe.
func (w *crdWatch) subscribe(ctx context.Context, observer crdObserver) error {
	select {
	case <-w.listed:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.refusal != nil {
		return w.refusal
	}
	w.observer = observer
	for _, crd := range w.present {
		observer(crd, false)
	}
	return nil
}

func (w *crdWatch) unsubscribe() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.observer = nil
}
