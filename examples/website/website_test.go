package website

import (
	"errors"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/examples/internal/suite"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestWebsite(t *testing.T) {
	ctrl.SetLogger(logr.Discard())
	env := &kcmenv.Environment{CRDDirectoryPaths: []string{"config/crd"}, Scheme: suite.Scheme(t, AddToScheme)}
	kcmtest.Start(t, env)
	// The operator runs under its own role. If that lacked a verb, even watch, Settle would name it.
	cfg, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "operators", Name: "website"}, "config/rbac")
	suite.Must(t, err)
	kcmtest.Manager(t, env, cfg, ctrl.Options{}, Setup)

	t.Run("the page comes and goes with the site", func(t *testing.T) {
		f := newFixture(t, env)
		f.wantPage("hello")
		f.delete(f.site)
		f.wantNoPage()
	})

	t.Run("a page that is deleted comes back", func(t *testing.T) {
		f := newFixture(t, env)
		f.delete(f.page())
		f.wantPage("hello")
	})

	t.Run("a restart writes nothing", func(t *testing.T) {
		f := newFixture(t, env)
		before := f.page().ResourceVersion
		kcmtest.Restart(t, env)
		if f.page().ResourceVersion != before {
			t.Error("the page was written again")
		}
	})

	t.Run("an edit survives an outage", func(t *testing.T) {
		f := newFixture(t, env)
		lift := kcmtest.Refuse(t, env, "update", &corev1.ConfigMap{}, apierrors.NewInternalError(errors.New("etcd is down")))
		f.patch(`{"page":"goodbye"}`)
		f.wantPage("hello")
		lift()
		f.wantPage("goodbye")
	})

	t.Run("no crash, error or stale cache changes the outcome", func(t *testing.T) {
		kcmtest.Interrupt(t, env, func(namespace string) {
			f := fixtureIn(t, env, namespace)
			f.patch(`{"page":"goodbye"}`)
			f.delete(f.page())
			f.wantPage("goodbye")
			f.delete(f.site)
		})
	})

	// Plain envtest never gets here, because nothing deletes the page. A reconciler that ignored the
	// deletionTimestamp would create it again, each time that the garbage collector deleted it.
	t.Run("a foreground delete does not bring the page back", func(t *testing.T) {
		f := newFixture(t, env)
		f.patch(`{"metadata":{"finalizers":["example.com/hold"]}}`)
		f.delete(f.site, client.PropagationPolicy(metav1.DeletePropagationForeground))
		f.wantNoPage()
		f.patch(`{"metadata":{"finalizers":null}}`)
	})
}

// A fixture is a Website in a namespace of its own. Each of its changes settles.
type fixture struct {
	t      *testing.T
	env    *kcmenv.Environment
	client client.Client
	site   *Website
}

func newFixture(t *testing.T, env *kcmenv.Environment) *fixture {
	return fixtureIn(t, env, kcmtest.Namespace(t, env))
}

func fixtureIn(t *testing.T, env *kcmenv.Environment, namespace string) *fixture {
	site := &Website{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "home"}, Page: "hello"}
	f := &fixture{t: t, env: env, client: kcmtest.Client(t, env), site: site}
	suite.Must(t, f.client.Create(t.Context(), site))
	kcmtest.Settle(t, env)
	return f
}

func (f *fixture) patch(patch string) {
	f.t.Helper()
	suite.Must(f.t, f.client.Patch(f.t.Context(), f.site, client.RawPatch(types.MergePatchType, []byte(patch))))
	kcmtest.Settle(f.t, f.env)
}

func (f *fixture) delete(object client.Object, options ...client.DeleteOption) {
	f.t.Helper()
	suite.Must(f.t, f.client.Delete(f.t.Context(), object, options...))
	kcmtest.Settle(f.t, f.env)
}

func (f *fixture) page() *corev1.ConfigMap {
	f.t.Helper()
	page := &corev1.ConfigMap{}
	suite.Must(f.t, f.client.Get(f.t.Context(), client.ObjectKeyFromObject(f.site), page))
	return page
}

func (f *fixture) wantPage(want string) {
	f.t.Helper()
	if got := f.page().Data["index.html"]; got != want {
		f.t.Errorf("the page says %q, want %q", got, want)
	}
}

func (f *fixture) wantNoPage() {
	f.t.Helper()
	if err := f.client.Get(f.t.Context(), client.ObjectKeyFromObject(f.site), &corev1.ConfigMap{}); !apierrors.IsNotFound(err) {
		f.t.Errorf("got %v for the page, want NotFound", err)
	}
}
