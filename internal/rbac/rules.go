package rbac

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// extraRulesPatience is how long to wait for the authorizer to drop rules that no role grants, in
// case they were just revoked. After that, they are assumed to come from another authorizer.
const extraRulesPatience = time.Second

// A binding is a RoleBinding, or with no namespace a ClusterRoleBinding.
type binding struct {
	namespace string
	subjects  []rbacv1.Subject
	role      rbacv1.RoleRef
}

func (b binding) binds(account types.NamespacedName) bool {
	return slices.ContainsFunc(b.subjects, func(s rbacv1.Subject) bool {
		switch s.Kind {
		case rbacv1.ServiceAccountKind:
			return s.Name == account.Name && (s.Namespace == account.Namespace || s.Namespace == "" && b.namespace == account.Namespace)
		case rbacv1.UserKind:
			return s.Name == "system:serviceaccount:"+account.Namespace+":"+account.Name
		default:
			return s.Name == "system:authenticated" || slices.Contains(kube.ServiceAccountGroups(account.Namespace), s.Name)
		}
	})
}

// Aggregated reports whether a role already has every rule of the roles that its
// aggregation rule selects.
func Aggregated(role rbacv1.ClusterRole, all []rbacv1.ClusterRole) bool {
	return ruleKeys(role.Rules).IsSuperset(ruleKeys(eventualRules(role, all, sets.New[string]())))
}

// eventualRules returns the rules that a role will have once it, and the roles that it selects,
// have been aggregated.
func eventualRules(role rbacv1.ClusterRole, all []rbacv1.ClusterRole, visited sets.Set[string]) []rbacv1.PolicyRule {
	if visited.Insert(role.Name); role.AggregationRule == nil {
		return role.Rules
	}
	var rules []rbacv1.PolicyRule
	for _, labelSelector := range role.AggregationRule.ClusterRoleSelectors {
		selector, err := metav1.LabelSelectorAsSelector(&labelSelector)
		if err != nil {
			continue
		}
		for _, other := range all {
			if !visited.Has(other.Name) && selector.Matches(labels.Set(other.Labels)) {
				rules = append(rules, eventualRules(other, all, visited)...)
			}
		}
	}
	if len(rules) == 0 {
		return role.Rules // The aggregation controller then leaves the role's rules in place.
	}
	return rules
}

// awaitGrants waits until the authorizer gives the account exactly what the stored roles grant. The
// authorizer reads from a cache, which lags behind them.
func (r Request) awaitGrants(ctx context.Context, asAccount *kube.Client) error {
	began := time.Now()
	pending := "the grants"
	err := kube.Poll(ctx, func() (bool, error) {
		stored, err := r.storedRules(ctx)
		if err != nil {
			return false, err
		}
		for namespace, want := range stored {
			review := &authorizationv1.SelfSubjectRulesReview{Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: namespace}}
			review, err := asAccount.AuthorizationV1().SelfSubjectRulesReviews().Create(ctx, review, metav1.CreateOptions{})
			if pending = "the grants in namespace " + namespace; apierrors.IsUnauthorized(err) {
				return false, nil
			} else if err != nil {
				return false, err
			}
			have := reviewedRules(review.Status)
			if !have.IsSuperset(want) || !have.Equal(want) && time.Since(began) < extraRulesPatience {
				return false, nil
			}
		}
		return true, nil
	})
	if err != nil {
		return fmt.Errorf("wait for %s to be in force: %w", pending, err)
	}
	return nil
}

// storedRules returns the account's rules in each namespace where it has a binding.
func (r Request) storedRules(ctx context.Context) (map[string]sets.Set[string], error) {
	api, all := r.Client.RbacV1(), metav1.ListOptions{}
	clusterBindings, err := api.ClusterRoleBindings().List(ctx, all)
	if err != nil {
		return nil, err
	}
	roleBindings, err := api.RoleBindings("").List(ctx, all)
	if err != nil {
		return nil, err
	}
	clusterRoles, err := api.ClusterRoles().List(ctx, all)
	if err != nil {
		return nil, err
	}
	var bindings []binding
	for _, b := range clusterBindings.Items {
		bindings = append(bindings, binding{subjects: b.Subjects, role: b.RoleRef})
	}
	for _, b := range roleBindings.Items {
		bindings = append(bindings, binding{namespace: b.Namespace, subjects: b.Subjects, role: b.RoleRef})
	}

	everywhere := sets.New[string]()
	rules := map[string]sets.Set[string]{r.Account.Namespace: sets.New[string]()}
	for _, b := range bindings {
		if !b.binds(r.Account) {
			continue
		}
		var granted []rbacv1.PolicyRule
		if b.role.Kind == "Role" {
			role, err := api.Roles(b.namespace).Get(ctx, b.role.Name, metav1.GetOptions{})
			if err != nil && !apierrors.IsNotFound(err) {
				return nil, err
			}
			granted = role.Rules
		} else if i := slices.IndexFunc(clusterRoles.Items, func(role rbacv1.ClusterRole) bool { return role.Name == b.role.Name }); i >= 0 {
			if granted = clusterRoles.Items[i].Rules; r.Aggregates {
				granted = eventualRules(clusterRoles.Items[i], clusterRoles.Items, sets.New[string]())
			}
		}
		if b.namespace == "" {
			everywhere = everywhere.Union(ruleKeys(granted))
		} else {
			rules[b.namespace] = rules[b.namespace].Union(ruleKeys(granted))
		}
	}
	for namespace := range rules {
		rules[namespace] = rules[namespace].Union(everywhere)
	}
	return rules, nil
}

func ruleKeys(rules []rbacv1.PolicyRule) sets.Set[string] {
	keys := sets.New[string]()
	for _, rule := range rules {
		var parts []string
		for _, list := range [][]string{rule.Verbs, rule.APIGroups, rule.Resources, rule.ResourceNames, rule.NonResourceURLs} {
			parts = append(parts, strings.Join(list, ","))
		}
		keys.Insert(strings.Join(parts, "|"))
	}
	return keys
}

func reviewedRules(status authorizationv1.SubjectRulesReviewStatus) sets.Set[string] {
	var rules []rbacv1.PolicyRule
	for _, rule := range status.ResourceRules {
		rules = append(rules, rbacv1.PolicyRule{Verbs: rule.Verbs, APIGroups: rule.APIGroups, Resources: rule.Resources, ResourceNames: rule.ResourceNames})
	}
	for _, rule := range status.NonResourceRules {
		rules = append(rules, rbacv1.PolicyRule{Verbs: rule.Verbs, NonResourceURLs: rule.NonResourceURLs})
	}
	return ruleKeys(rules)
}
