package kcmenv_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// grant writes a manifest that gives the account "operator" a role with the rules.
func grant(t *testing.T, role string, rules ...string) string {
	return kit.WriteFile(t, filepath.Join(t.TempDir(), "rbac.yaml"), fmt.Sprintf(`
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: %[1]s}, rules: [%[2]s]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: operator},
 roleRef: {kind: Role, name: %[1]s}, subjects: [{kind: ServiceAccount, name: operator}]}`, role, strings.Join(rules, ",")))
}

func operator(t *testing.T, env *kcmenv.Environment, ns string, manifests ...string) *rest.Config {
	t.Helper()
	config, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: ns, Name: "operator"}, manifests...)
	kit.Must(t, err)
	return config
}

func TestAccountFromAnUnbuiltKustomizeFolder(t *testing.T) {
	t.Parallel()
	c := stock.client(t)
	config, err := stock.env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "system", Name: "controller-manager"}, filepath.Join(kit.Root(), "testdata", "rbac"))
	kit.Must(t, err)
	as := kit.NewClient(t, config)
	as.Add(kit.Custom("Widget", "system", "cluster-wide-grant"))
	as.Add(kit.ConfigMap("system", "namespaced-grant"))
	kit.WantError(t, as.Create(t.Context(), kit.ConfigMap("default", "elsewhere")), "forbidden")
	c.WantGone(kit.ConfigMap("system", "not-rbac"))
	wantUser(t, config, "system:serviceaccount:system:controller-manager")

	var claims struct{ Exp int64 }
	payload, err := base64.RawURLEncoding.DecodeString(strings.Split(config.BearerToken, ".")[1])
	kit.Must(t, err)
	kit.Must(t, json.Unmarshal(payload, &claims))
	if left := time.Until(time.Unix(claims.Exp, 0)); left < 6*24*time.Hour || len(config.CertData) > 0 {
		t.Errorf("the token lasts %s, beside a certificate of %d bytes; want a week and none", left, len(config.CertData))
	}
}

func TestChangedGrantsAreInForceOnReturn(t *testing.T) {
	env, _, ns := stock.use(t)
	for i, resource := range []string{"configmaps", "secrets", "configmaps", "secrets"} {
		// The role's name changes too, which a binding cannot do in place.
		as := kit.NewClient(t, operator(t, env, ns, grant(t, fmt.Sprint("role-", i/2), `{apiGroups: [""], resources: [`+resource+`], verbs: [list]}`)))
		configMaps, secrets := as.List(t.Context(), &corev1.ConfigMapList{}, client.InNamespace(ns)), as.List(t.Context(), &corev1.SecretList{}, client.InNamespace(ns))
		if (configMaps == nil) != (resource == "configmaps") || (secrets == nil) != (resource == "secrets") {
			t.Errorf("with a grant of %s, got %v and %v", resource, configMaps, secrets)
		}
	}
}

func TestAggregatedGrantsAreInForceOnReturn(t *testing.T) {
	env, _, ns := presets.use(t)
	// The rule reaches admin by way of view and edit.
	const manifest = `
{apiVersion: v1, kind: ServiceAccount, metadata: {name: operator}, secrets: [{name: twice}, {name: twice}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: operator},
 roleRef: {kind: ClusterRole, name: admin}, subjects: [{kind: ServiceAccount, name: operator}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, rules: [{apiGroups: [example.com], resources: [things-%d], verbs: [get]}],
 metadata: {name: things, labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}}}`
	for i := range 15 {
		as := kit.NewClient(t, operator(t, env, ns, kit.WriteFile(t, filepath.Join(t.TempDir(), "rbac.yaml"), fmt.Sprintf(manifest, i))))
		review := &authorizationv1.SelfSubjectAccessReview{}
		review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{Namespace: ns, Verb: "get", Group: "example.com", Resource: fmt.Sprint("things-", i)}
		if as.Add(review); !review.Status.Allowed {
			t.Errorf("grant %d is not in force", i)
		}
	}
}

func TestFaultyManifestsApplyNothing(t *testing.T) {
	env, c, prefix := stock.use(t)
	account := types.NamespacedName{Namespace: prefix + "x", Name: "operator"}
	good := kit.ReadFile(t, grant(t, "role", `{apiGroups: [""], resources: [pods], verbs: [get]}`))
	for content, want := range map[string][]string{
		good + "\n---\nkind: [":                                                 {"faulty.yaml, document 3"},
		strings.Replace(good, "verbs: [get]", "verbs: []", 1):                   {"faulty.yaml, document 1", "verbs"},
		strings.Replace(good, "Account, name: operator", "Account, name: x", 1): {"nothing in", "is bound to account " + account.String(), "ServiceAccount " + account.Namespace + "/x"},
		strings.Replace(good, "Role, name: role", "Role, name: absent", 1):      {"document 2", `Role "absent"`},
		strings.Replace(good, "Role, name: role", "ClusterRole, name: edit", 1): {`"edit"`, "+accounts"},
		"": {"no RoleBinding"},
	} {
		_, err := env.ServiceAccountConfig(t.Context(), account, kit.WriteFile(t, filepath.Join(t.TempDir(), "faulty.yaml"), content))
		kit.WantError(t, err, want...)
	}
	c.WantGone(kit.Namespace(account.Namespace))
	_, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Name: "operator"})
	kit.WantError(t, err, "needs a valid namespace")
}

func TestOwnerReferencesPermissionEnforcement(t *testing.T) {
	env, c := resettable.take(t)
	before, err := env.Denials()
	kit.Must(t, err)
	owner := c.Add(&rbacv1.Role{ObjectMeta: kit.Meta("default", "owner")})
	child := kit.ConfigMap("default", "child")
	child.OwnerReferences = []metav1.OwnerReference{c.Reference(owner)}

	const children = `{apiGroups: [""], resources: [configmaps], verbs: [create, delete]}`
	kit.WantError(t, kit.NewClient(t, operator(t, env, "default", grant(t, "role", children))).Create(t.Context(), child), "cannot set blockOwnerDeletion")
	finalizers := `{apiGroups: [rbac.authorization.k8s.io], resources: [roles/finalizers], verbs: [update]}`
	kit.NewClient(t, operator(t, env, "default", grant(t, "role", children, finalizers))).Add(child)
	c.Remove(owner, foreground)
	c.AwaitGone(child, owner)
	if denials, err := env.Denials(); err != nil || len(denials) > len(before) {
		t.Errorf("got %v and %v, want no new denials: neither admission's nor the control plane's count", denials, err)
	}
}
