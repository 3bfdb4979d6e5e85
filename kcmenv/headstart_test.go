//go:build unix

package kcmenv_test

import (
	"fmt"
	"path/filepath"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/config"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// The first API server never seems healthy, since it refuses to tell a stranger. It exits once it has a CRD.
const fallsOverOnce = `#!/bin/sh
real='%s' audit=
for flag; do case $flag in --audit-log-path=*) audit=${flag#*=} ;; esac; done
[ -n "$audit" ] && [ ! -e "$0.seen" ] || exec "$real" "$@"
"$real" "$@" --anonymous-auth=false &
until grep '"resource":"customresourcedefinitions","name":"earlys.*"code":201' "$audit" >"$0.seen"; do sleep 0.05; done
kill -KILL $!
exit 1
`

// This also shows that the newest controller-runtime's health check can be diverted.
func TestDriftInTheHeadStart(t *testing.T) {
	t.Parallel()
	server := kit.WriteFile(t, filepath.Join(t.TempDir(), "kube-apiserver"), fmt.Sprintf(fallsOverOnce, filepath.Join(kit.Assets(), "kube-apiserver")))
	env := &kcmenv.Environment{CRDs: []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Early")}}
	env.ControlPlane.GetAPIServer().Path = server

	c := start(t, env)
	kit.WantText(t, kit.ReadFile(t, server+".seen"), `"verb":"create"`)
	logged.AwaitLine(t, "trying again", "kube-apiserver has exited")
	owner := c.Add(kit.Custom("Early", "default", "owner"))
	child := c.Add(kit.ConfigMap("default", "child"), owner)
	c.Remove(owner)
	c.AwaitGone(child)
}

func TestWebhooksAreInstalledOnlyOnceTheServerIsHealthy(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{ControllerManager: controllers("none")}
	// This is never served, so it would keep a starting API server from making its roles.
	hook := validatingWebhook("roles", []string{"*"}, admissionv1.Create)
	hook.Webhooks[0].Rules[0].APIGroups = []string{"rbac.authorization.k8s.io"}
	env.WebhookInstallOptions.ValidatingWebhooks = append(env.WebhookInstallOptions.ValidatingWebhooks, hook)

	var logged kit.Buffer
	access.SetExtras(env, config.Extras{Logger: logged.Logger()})
	start(t, env).WantPresent(&rbacv1.ClusterRole{ObjectMeta: kit.Meta("", "view")})
	if retries := logged.Lines("trying again"); len(retries) > 0 {
		t.Errorf("got %q", retries)
	}
}
