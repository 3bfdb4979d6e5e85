package rbac

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// settle prepares an object to be applied. It fills in the namespace where kustomize or helm would
// have, and clears the metadata that an object exported from another cluster carries.
func (m resource) settle(namespace string) {
	switch m.object.(type) {
	case *corev1.ServiceAccount, *rbacv1.Role, *rbacv1.RoleBinding:
		m.object.SetNamespace(cmp.Or(m.object.GetNamespace(), namespace))
	default:
		m.object.SetNamespace("")
	}
	if account, ok := m.object.(*corev1.ServiceAccount); ok {
		// Server-side apply refuses a duplicate entry, though a create does not.
		listed := sets.New[string]()
		account.Secrets = slices.DeleteFunc(account.Secrets, func(secret corev1.ObjectReference) bool {
			defer listed.Insert(secret.Name)
			return listed.Has(secret.Name)
		})
	}
	b := m.binding()
	for i, subject := range b.subjects {
		if subject.Kind == rbacv1.ServiceAccountKind {
			b.subjects[i].Namespace = cmp.Or(subject.Namespace, b.namespace, namespace)
		}
	}
	m.object.SetUID("")
	m.object.SetResourceVersion("")
	m.object.SetManagedFields(nil)
	m.object.SetOwnerReferences(nil)
}

// binding returns the resource as a binding. For any other kind, the result has no subjects.
func (m resource) binding() binding {
	switch o := m.object.(type) {
	case *rbacv1.RoleBinding:
		return binding{namespace: o.Namespace, subjects: o.Subjects, role: o.RoleRef}
	case *rbacv1.ClusterRoleBinding:
		return binding{subjects: o.Subjects, role: o.RoleRef}
	default:
		return binding{}
	}
}

// check returns an error if a manifest would fail to apply, or if the manifests would grant the
// account nothing. It runs before anything is applied.
func (r Request) check(ctx context.Context, manifests []resource) error {
	others, bound := sets.New[string](), false
	for _, m := range manifests {
		if err := r.dryRun(ctx, m); err != nil {
			return fmt.Errorf("%s: %w", m.origin, printable.Error(err))
		}
		b := m.binding()
		for _, subject := range b.subjects {
			others.Insert(printable.Name(subject.Kind) + " " + kube.QualifiedName(subject.Namespace, subject.Name))
		}
		if b.binds(r.Account) {
			bound = true
			if err := r.checkRole(ctx, b, manifests); err != nil {
				return fmt.Errorf("%s: %w", m.origin, printable.Error(err))
			}
		}
	}
	switch where := strings.Join(r.Manifests, ", "); {
	case bound:
		return nil
	case len(others) == 0:
		return fmt.Errorf("no RoleBinding or ClusterRoleBinding in %s binds account %s, or anyone else", where, r.Account)
	default:
		return fmt.Errorf("nothing in %s is bound to account %s; the subjects that are bound are %s", where, r.Account, strings.Join(sets.List(others), ", "))
	}
}

func (r Request) checkRole(ctx context.Context, b binding, manifests []resource) error {
	i := slices.IndexFunc(manifests, func(m resource) bool {
		return m.object.GetObjectKind().GroupVersionKind().Kind == b.role.Kind && m.object.GetName() == b.role.Name &&
			(b.role.Kind == "ClusterRole" || m.object.GetNamespace() == b.namespace)
	})
	var role client.Object
	var err error
	switch {
	case i >= 0:
		role = manifests[i].object
	case b.role.Kind == "Role":
		role, err = r.Client.RbacV1().Roles(b.namespace).Get(ctx, b.role.Name, metav1.GetOptions{})
	default:
		role, err = r.Client.RbacV1().ClusterRoles().Get(ctx, b.role.Name, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		return fmt.Errorf("it binds %s %q, which is neither in the manifests nor in the cluster", b.role.Kind, b.role.Name)
	}
	if aggregate, ok := role.(*rbacv1.ClusterRole); ok && err == nil && aggregate.AggregationRule != nil && len(aggregate.Rules) == 0 && !r.Aggregates {
		return fmt.Errorf("it binds the aggregated ClusterRole %q, which grants nothing until +clusterrole-aggregation or +accounts is in KCM_CONTROLLERS", b.role.Name)
	}
	return err
}

func (r Request) dryRun(ctx context.Context, m resource) error {
	namespace := m.object.GetNamespace()
	if problems := validation.ValidateNamespaceName(namespace, false); namespace != "" && len(problems) > 0 {
		return fmt.Errorf("namespace %q: %s", namespace, strings.Join(problems, "; "))
	}
	err := patch(ctx, r.Client, m.object, []string{metav1.DryRunAll})
	if apierrors.IsNotFound(err) && namespace != "" {
		// The object's namespace does not exist yet, and any other will do for validation.
		m.object.SetNamespace(metav1.NamespaceDefault)
		defer m.object.SetNamespace(namespace)
		err = patch(ctx, r.Client, m.object, []string{metav1.DryRunAll})
	}
	if changesRole(err) {
		return nil
	}
	return err
}
