package controllers_test

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestMain(m *testing.M) { kit.Main(m, nil) }

func choose(base, variable string) (controllers.Selection, error) {
	return controllers.Select(controllers.KnownCatalog(), controllers.List{Origin: "field", Text: base}, controllers.List{Origin: "variable", Text: variable})
}

func short(selection controllers.Selection) string {
	var names []string
	for _, name := range selection.Names() {
		names = append(names, controllers.Aliases(name)[0])
	}
	return strings.Join(names, " ")
}

func TestSelect(t *testing.T) {
	for _, test := range []struct{ base, variable, want string }{
		{"", "", "gc namespace pvc-protection"},
		{"", " ,; ", "gc namespace pvc-protection"},
		{"job", "", "job"},
		{"job", "ttl", "ttl"},
		{"job", "+ttl", "job ttl"},
		{"+job", "-gc", "job namespace pvc-protection"},
		{"job", "default", "gc namespace pvc-protection"},
		{"", "+job,gc", "gc job"},
		{"", "+job,-job", "gc namespace pvc-protection"},
		{"", "-gc,+gc", "gc namespace pvc-protection"},
		{"", "default - gc", "namespace pvc-protection"},
		{"", "none", ""},
		{"none", "+gc", "gc"},
		{"", "none,+job", "job"},
		{"", "-all", ""},
		{"", `"GC; Namespace-Controller"`, "gc namespace"},
		{"", "garbagecollector\tpvc_protection\r\n", "gc pvc-protection"},
		{"", "garbage-collector,podgc-controller", "gc podgc"},
		{"", "service,service-cidr", "service-cidr service"},
		{"", "accounts,-serviceaccount-token", "clusterrole-aggregation root-ca-cert-publisher serviceaccount"},
	} {
		selection, err := choose(test.base, test.variable)
		if got := short(selection); err != nil || got != test.want {
			t.Errorf("%q then %q gives %q, %v; want %q", test.base, test.variable, got, err, test.want)
		}
	}
}

func TestOnlyANameMakesAControllerRequired(t *testing.T) {
	selection, err := choose("*", "+job,+workloads,-gc")
	kit.Must(t, err)
	if !selection.Named("job-controller") || selection.Named("cronjob-controller") || !selection.Has("ttl-controller") ||
		selection.Has(controllers.GarbageCollector) || selection.Has("token-cleaner-controller") {
		t.Errorf("got %+v", selection)
	}
}

func TestErrorsNameTheOriginAndTheNearestName(t *testing.T) {
	for word, nearest := range map[string]string{
		"namespaces": "namespace", "-garbage-colector": "garbage-collector", "acounts": "accounts", "pvc": "pvc-protection",
		"quota": "resourcequota", "deploy": "deployment", "non": "none", "--gc": "gc",
		"false": "none", "OFF": "none", "0": "none", "no": "none", "true": "default",
	} {
		_, err := choose("", word)
		kit.WantError(t, err, "variable: unknown controller", `did you mean "`+nearest+`"`)
	}
	_, err := choose("gc,+", "")
	kit.WantError(t, err, "field", "must be followed")
}

func TestTheBinaryDecidesWhichControllersExist(t *testing.T) {
	catalog, err := controllers.ParseCatalog("All controllers: future-thing-controller, namespace-controller,\n   persistentvolume-protection-controller\n" +
		"  Disabled-by-default controllers: future-thing-controller (default [*])")
	kit.Must(t, err)
	for text, want := range map[string]string{"Future-Thing": "future-thing", "*": "namespace pv-protection", "storage,-job": "pv-protection"} {
		if selection, err := controllers.Select(catalog, controllers.List{Text: text}); err != nil || short(selection) != want {
			t.Errorf("%q gives %q, %v; want %q", text, short(selection), err, want)
		}
	}
	_, err = controllers.Select(catalog, controllers.List{Text: "job"})
	kit.WantError(t, err, `has no controller "job"`)
	_, err = controllers.ParseCatalog("usage: etcd")
	kit.WantError(t, err, "lists no controllers")

	if none, err := controllers.Preselect(false, controllers.List{Text: "future-thing"}); none || err != nil {
		t.Errorf("a name that may be new got %t, %v before the binary was asked", none, err)
	}
	_, err = controllers.Preselect(false, controllers.List{Text: "namespce"})
	kit.WantError(t, err, "did you mean")
}

func TestRealHelpIsRead(t *testing.T) {
	help, err := binaries.Output(t.Context(), filepath.Join(kit.Assets(), kit.Manager), "--help")
	kit.Must(t, err)
	catalog, err := controllers.ParseCatalog(help)
	kit.Must(t, err)
	all, err := controllers.Select(catalog, controllers.List{Text: "*"})
	kit.Must(t, err)
	for _, preset := range catalog.Presets() {
		if missing := sets.New(preset.Controllers...).Delete(all.Names()...).Delete(controllers.VACProtection); len(missing) > 0 {
			t.Errorf("the binary lacks %v of the preset %s", sets.List(missing), preset.Name)
		}
	}
	if !slices.Contains(catalog.Names(), "token-cleaner-controller") || all.Has("token-cleaner-controller") {
		t.Error("a controller that is off by default was misread")
	}
}

// However a list is spelled, it selects what a plain set would hold.
func TestSpellingDoesNotMatter(t *testing.T) {
	random, names := rand.New(rand.NewPCG(7, 7)), controllers.KnownCatalog().Names()
	pick := func(options []string) string { return options[random.IntN(len(options))] }
	for range 500 {
		want, text := sets.New(controllers.Basic()...), ""
		for range random.IntN(8) {
			name, sign := pick(names), pick([]string{"+", "-"})
			if want.Insert(name); sign == "-" {
				want.Delete(name)
			}
			word := pick(append(controllers.Aliases(name), name))
			text += pick([]string{",", ";", " ", "\n", " ,, "}) + sign + pick([]string{word, strings.ToUpper(word)})
		}
		if got, err := choose("", text); err != nil || !slices.Equal(got.Names(), sets.List(want)) {
			t.Fatalf("%q gives %v, %v; want %v", text, got.Names(), err, sets.List(want))
		}
	}
}

func FuzzSelect(f *testing.F) {
	for _, seed := range []string{"", "+accounts;-GC", "* - job", "none,+", "\xff-", "'default'"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		selection, err := choose("", text)
		if err != nil {
			kit.WantError(t, err, "variable: ")
			return
		}
		again, err := choose("", "none,"+strings.Join(selection.Names(), ","))
		if err != nil || !slices.Equal(again.Names(), selection.Names()) {
			t.Errorf("%q gives %v, which reads back as %v, %v", text, selection.Names(), again.Names(), err)
		}
	})
}

func TestNodesWidenTheDefault(t *testing.T) {
	for text, want := range map[string]bool{"": true, "default": true, "-job": true, "-statefulset": false, "-workloads": false, "gc": false} {
		selection, err := controllers.Select(controllers.KnownCatalog().WithNodes(true), controllers.List{Text: text})
		if all := selection.Has("statefulset-controller") && selection.Has(controllers.VolumeBinder) && selection.Has(controllers.EndpointSlice); err != nil || all != want {
			t.Errorf("%q: got %v, %v", text, selection.Names(), err)
		}
	}
	if none, err := controllers.Preselect(true, controllers.List{Text: "-gc,-namespace,-pvc-protection"}); none || err != nil {
		t.Errorf("got %t, %v; want the workload controllers to remain", none, err)
	}
}
