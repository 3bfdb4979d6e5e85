package sweep

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A pin adds to a Baseline what a service account needs to go on working.
type pin struct {
	account types.NamespacedName
	entries entries
}

// Pin adds to the baseline an account, the objects that have been applied for it, and their
// namespaces. They replace the account's earlier ones. An account that has an owner is left to go with it.
func (b *Baseline) Pin(ctx context.Context, client *kube.Client, account types.NamespacedName, applied []kube.Object) error {
	b.Unpin(account)
	held, err := b.current()
	if err != nil {
		return err
	}
	itself := kube.Named(kube.Core("ServiceAccount", true), account.Namespace, account.Name)
	objects := append(slices.Clone(applied), itself)
	for _, o := range objects {
		if o.Namespace != "" {
			objects = append(objects, kube.Named(kube.NamespaceKind(), "", o.Namespace))
		}
	}
	p := pin{account: account, entries: entries{}}
	for i, o := range objects {
		_, done := p.entries[nameOf(o)]
		e, known := held[nameOf(o)]
		if done {
			continue
		}
		if i < len(applied) || !known || e.content == nil {
			e, err = readEntry(ctx, client, o, i >= len(applied))
		}
		if err != nil || !known && nameOf(o) == nameOf(itself) && len(e.OwnerReferences) > 0 {
			return err
		}
		p.entries[nameOf(o)] = e
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	for _, e := range p.entries {
		b.add(p.entries, e)
		b.watched = append(b.watched, e.Object)
	}
	b.pins = append(b.pins, p)
	return nil
}

// readEntry returns an entry for an object as it is now or, if bare is set, as if it had just been created.
func readEntry(ctx context.Context, client *kube.Client, o kube.Object, bare bool) (entry, error) {
	object, err := client.Whole(o).Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil {
		return entry{}, fmt.Errorf("read %s: %w", o, err)
	}
	if bare {
		strip(object)
	}
	return entryOf(o.Kind, object)
}

// strip removes what a test may have set on an account or a namespace.
func strip(object *unstructured.Unstructured) {
	for _, field := range []string{"imagePullSecrets", "secrets", "automountServiceAccountToken"} {
		delete(object.Object, field)
	}
	object.SetLabels(nil)
	if object.GetNamespace() == "" {
		object.SetLabels(map[string]string{corev1.LabelMetadataName: object.GetName()})
	}
	object.SetAnnotations(nil)
	object.SetFinalizers(nil)
	object.SetResourceVersion("")
}

// Unpin undoes Pin.
func (b *Baseline) Unpin(account types.NamespacedName) {
	b.mu.Lock()
	defer b.mu.Unlock()
	i := slices.IndexFunc(b.pins, func(p pin) bool { return p.account == account })
	if i < 0 {
		return
	}
	// Nothing need be written for these to differ from the baseline, so have Reset look at them.
	for _, e := range b.pins[i].entries {
		b.watched = append(b.watched, e.Object)
	}
	b.pins = slices.Delete(b.pins, i, i+1)
}
