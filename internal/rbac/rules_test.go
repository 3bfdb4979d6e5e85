package rbac

import (
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestAggregationIsFollowedThroughOtherRoles(t *testing.T) {
	role := func(name, into string) rbacv1.ClusterRole {
		return rbacv1.ClusterRole{
			ObjectMeta:      metav1.ObjectMeta{Name: name, Labels: map[string]string{"into": into}},
			AggregationRule: &rbacv1.AggregationRule{ClusterRoleSelectors: []metav1.LabelSelector{{MatchLabels: map[string]string{"into": name}}}},
		}
	}
	// admin and view select each other, which must not be followed for ever.
	admin, view, leaf := role("admin", "view"), role("view", "admin"), role("leaf", "view")
	leaf.AggregationRule, leaf.Rules = nil, []rbacv1.PolicyRule{{Resources: []string{"things"}, Verbs: []string{"get"}}}
	if Aggregated(admin, []rbacv1.ClusterRole{admin, view, leaf}) {
		t.Error("admin counts as aggregated, though it lacks a rule that view is yet to get")
	}
	if admin.Rules = leaf.Rules; !Aggregated(admin, []rbacv1.ClusterRole{admin, view, leaf}) {
		t.Error("admin has every rule, but does not count as aggregated")
	}
}
