package kcmenv_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// setFields lists the exported fields below value that are not zero.
func setFields(value reflect.Value, path string, into sets.Set[string]) sets.Set[string] {
	if value.IsZero() {
		return into
	}
	into.Insert(path)
	if value = reflect.Indirect(value); value.Kind() == reflect.Struct {
		for _, field := range reflect.VisibleFields(value.Type()) {
			if field.IsExported() && len(field.Index) == 1 {
				setFields(value.Field(field.Index[0]), path+"."+field.Name, into)
			}
		}
	}
	return into
}

func objectNames(t *testing.T, config *rest.Config) sets.Set[string] {
	c, err := kube.NewClient(config)
	kit.Must(t, err)
	defer c.Close()
	api, err := c.Discover(t.Context())
	kit.Must(t, err)
	names := sets.New[string]()
	for _, o := range c.List(t.Context(), api.Kinds, "").Objects {
		if o.Kind.Name != "Event" {
			names.Insert(o.String())
		}
	}
	return names
}

// unservedWebhooks refuse every write, as a suite's do until its manager starts.
func unservedWebhooks() kcmenv.WebhookInstallOptions {
	hook := validatingWebhook("unserved", []string{"*"}, admissionv1.OperationAll)
	return kcmenv.WebhookInstallOptions{ValidatingWebhooks: []*admissionv1.ValidatingWebhookConfiguration{hook}}
}

func TestStartLeavesWhatEnvtestLeaves(t *testing.T) {
	t.Parallel()
	plain, env := &envtest.Environment{CRDs: testCRDs()}, &kcmenv.Environment{CRDs: testCRDs()}
	_, err := plain.Start()
	kit.Must(t, err)
	defer func() { kit.Must(t, plain.Stop()) }()
	server := env.ControlPlane.GetAPIServer()
	start(t, env)

	want := setFields(reflect.ValueOf(plain), "", sets.New[string]())
	for name, got := range map[string]sets.Set[string]{
		"Environment": setFields(reflect.ValueOf(env), "", sets.New[string]()).Delete(".ControllerManager", ".ControllerManager.Path"),
		"Envtest()":   setFields(reflect.ValueOf(env.Envtest()), "", sets.New[string]()),
	} {
		// The transport is wrapped, to explain a NotFound before it is returned.
		if !got.Delete(".Config.WrapTransport").Equal(want) {
			t.Errorf("%s differs from envtest in whether it sets %v", name, sets.List(got.SymmetricDifference(want)))
		}
	}
	if theirs := plain.ControlPlane; server != env.ControlPlane.APIServer || server.Path != theirs.APIServer.Path || env.ControlPlane.Etcd.Path != theirs.Etcd.Path {
		t.Errorf("got the paths %s and %s, want envtest's in the caller's struct", server.Path, env.ControlPlane.Etcd.Path)
	}
	kit.Eventually(t, func() error {
		differing := objectNames(t, env.Config).SymmetricDifference(objectNames(t, plain.Config))
		return kit.Unless(len(differing) == 0, "the objects differ from envtest's in %v", sets.List(differing))
	})

	stdout, err := kubectl(t, env, "get", "crds")
	kit.Must(t, err)
	kit.WantText(t, stdout, "widgets."+kit.Group)
	_, err = env.Start()
	kit.WantError(t, err, "already running")
}

func TestStopAndStartAgain(t *testing.T) {
	assets, calls := useNotingAssets(t)
	tmp, artifacts := ownTemp(t), t.TempDir()
	t.Setenv("ARTIFACTS", artifacts)
	env := &kcmenv.Environment{CRDs: testCRDs(), WebhookInstallOptions: unservedWebhooks(), ControllerManager: controllers("+accounts")}
	env.ControlPlane.GetAPIServer().Args = []string{
		"--etcd-servers={{ .EtcdURL.String }}", "--cert-dir={{ .CertDir }}", "--secure-port={{ .SecurePort }}", "--bind-address=127.0.0.1",
		"--service-account-issuer=https://issuer.test",
		"--service-account-key-file={{ .CertDir }}/sa-signer.crt", "--service-account-signing-key-file={{ .CertDir }}/sa-signer.key",
	}
	// envtest escapes its templates for HTML, which an awkward folder does not survive.
	env.ControlPlane.APIServer.CertDir = t.TempDir()
	kit.Must(t, env.Stop())
	for round := range 2 {
		_, err := env.Start()
		kit.Must(t, err)
		config, err := clientcmd.RESTConfigFromKubeConfig(env.KubeConfig)
		kit.Must(t, err)
		c := kit.NewClient(t, config)
		kit.WantError(t, c.Create(t.Context(), kit.ConfigMap("default", "refused")), "unserved")
		c.WantPresent(kit.CRD("Widget"))
		if _, err := os.Stat(filepath.Join(env.WebhookInstallOptions.LocalServingCertDir, "tls.crt")); err != nil {
			t.Error(err)
		}
		// Plain envtest takes 20 s and fails here.
		watcher, err := kubernetes.NewForConfigOrDie(config).CoreV1().Pods("").Watch(t.Context(), metav1.ListOptions{})
		kit.Must(t, err)
		kit.Must(t, errors.Join(env.Stop(), env.Stop(), kit.Leftovers(t, tmp)))
		watcher.Stop()
		wantQuestions(t, calls, round == 0)
		if path := env.ControlPlane.APIServer.Path; path != filepath.Join(assets, "kube-apiserver") {
			t.Errorf("the API server's Path is %s", path)
		}
		if got := kit.Entries(t, artifacts); len(got) != round+1 || !slices.Contains(kit.Entries(t, filepath.Join(artifacts, got[round])), "etcd.log") {
			t.Errorf("ARTIFACTS holds %v, want a folder of logs for each run", got)
		}
		env.CRDs = append(env.CRDs, kit.CRD("Extra"))
	}
	kit.WantError(t, env.Reset(t.Context()), "not running")
}

func TestOwnFoldersAndDataSurvive(t *testing.T) {
	t.Parallel()
	data, certs := awkwardDir(t), awkwardDir(t)
	var etcdLog kit.Buffer
	newEnv := func() *kcmenv.Environment {
		return &kcmenv.Environment{ControlPlane: kcmenv.ControlPlane{
			Etcd: &kcmenv.Etcd{DataDir: data, Err: &etcdLog}, APIServer: &kcmenv.APIServer{CertDir: certs},
		}}
	}
	first := newEnv()
	first.CRDs = testCRDs()
	stopAdding := keepAddingUsers(t, first)
	old := start(t, first)
	kept := old.Add(kit.ConfigMap("default", "kept"))
	kit.Must(t, first.Stop())
	// As under envtest, a client from before works again. An edit in place is kept.
	first.CRDs[0] = kit.CRD("Replacement")
	start(t, first)
	old.WantPresent(kept, kit.CRD("Replacement"))
	stopAdding()
	last, err := first.AddUser(kcmenv.User{Name: "last"}, nil)
	kit.Must(t, err)
	wantUser(t, last.Config(), "last")
	kit.Must(t, first.Stop())
	kit.WantText(t, etcdLog.String(), "received signal; shutting down", "closed etcd server")
	if first.ControlPlane.Etcd.DataDir != data || !slices.Contains(kit.Entries(t, certs), "apiserver.crt") {
		t.Error("the caller's folders were not left as they were")
	}
	moved := newEnv()
	moved.ControlPlane.APIServer.Address = "127.0.0.2"
	_, err = moved.Start()
	kit.WantError(t, err, "CertDir", "not 127.0.0.2", "remove it")
	start(t, newEnv()).WantPresent(kept)
}

func TestFailedStartNamesTheCauseAndRollsBack(t *testing.T) {
	for name, test := range map[string]struct {
		spoil func(*kcmenv.Environment)
		want  []string
	}{
		"etcd": {
			func(env *kcmenv.Environment) { env.ControlPlane.Etcd.Configure().Set("no-such-flag", "1") },
			[]string{"etcd exited (exit status", "no-such-flag"},
		},
		"API server": {
			func(env *kcmenv.Environment) { env.ControlPlane.GetAPIServer().Configure().Set("no-such-flag", "1") },
			[]string{"kube-apiserver exited (exit status 1)", "unknown flag: --no-such-flag"},
		},
		"controller manager": {
			func(env *kcmenv.Environment) { env.ControllerManager.Configure().Set("no-such-flag", "1") },
			[]string{"kube-controller-manager", "exited (exit status 1)", "unknown flag: --no-such-flag"},
		},
		"CRD template": {
			func(env *kcmenv.Environment) {
				env.CRDDirectoryPaths = []string{filepath.Join(kit.Root(), "testdata", "templates")}
			},
			[]string{"crd.yaml, document 1", "helm template"},
		},
		"CRD path": {
			func(env *kcmenv.Environment) {
				env.CRDDirectoryPaths, env.ErrorIfCRDPathMissing = []string{"no-such-path"}, true
			},
			[]string{"no-such-path"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			tmp := ownTemp(t)
			env := &kcmenv.Environment{ControlPlane: kcmenv.ControlPlane{Etcd: &kcmenv.Etcd{}}}
			test.spoil(env)
			_, err := env.Start()
			left := kit.Leftovers(t, tmp)
			kit.Must(t, errors.Join(left, env.Stop()))
			kit.WantError(t, err, test.want...)
			if strings.Contains(err.Error(), "timeout") {
				t.Errorf("the failure is reported as a time-out: %v", err)
			}
		})
	}
}

func TestCancelledStartRollsBack(t *testing.T) {
	for stage, reached := range map[string]func(t *testing.T, tmp string) bool{
		"API server": func(t *testing.T, tmp string) bool { return len(kit.Processes(t, tmp, "--etcd-servers")) > 0 },
		"CRDs": func(t *testing.T, tmp string) bool {
			return slices.ContainsFunc(kit.Entries(t, tmp), func(name string) bool { return strings.HasPrefix(name, "envtest-serving-certs") })
		},
	} {
		t.Run(stage, func(t *testing.T) {
			tmp := ownTemp(t)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			env, failed := &kcmenv.Environment{CRDs: manyCRDs(200)}, make(chan error)
			go func() {
				_, err := env.StartContext(ctx)
				failed <- err
			}()
			kit.Eventually(t, func() error { return kit.Unless(reached(t, tmp), "the start has not got there") })
			cancel()
			if err := <-failed; !errors.Is(err, context.Canceled) {
				t.Errorf("got %v, want the cancellation", err)
			}
			kit.Must(t, errors.Join(kit.Leftovers(t, tmp), env.Stop()))
		})
	}
}
