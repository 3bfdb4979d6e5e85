package kubelet_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestRulesAsPeopleTypeThem(t *testing.T) {
	for typed, want := range map[string]string{
		"":                                  "",
		" ;\r\n":                            "",
		" crash loop backoff\r\n":           "CrashLoopBackOff",
		"exited : 03":                       "Exited:3",
		"oomkilled Container = proxy":       "OOMKilled container=proxy",
		"Unready, image=db:2, container=db": "Unready image=db:2 container=db",
		"Exited:1 message=disk is full; Pending container=a": `Exited:1 message="disk is full"; Pending container=a`,
		"Exited:1 message=it's full container=a":             `Exited:1 container=a message="it's full"`,
		`Exited:1 message='{"a": 1; image=b}'`:               `Exited:1 message="{\"a\": 1; image=b}"`,
		"Unready\r\nReady image='db:2'\r\n":                  "Unready; Ready image=db:2",
		"Unready container=a; Ready":                         "Unready container=a; Ready",
		"Unready; Pending":                                   "Pending",
	} {
		if got, err := kubelet.ParseRules(typed); err != nil || got.String() != want {
			t.Errorf("%q: got %q and %v, want %q", typed, got, err, want)
		}
	}
	for _, text := range []string{"Running", "Exited", "Exited:", "Exited:-1", "Exited:256", "Exited:1x", "1", "Ready imag=a", "image=a"} {
		_, err := kubelet.ParseRules(text)
		kit.WantError(t, err, fmt.Sprintf("%q", text), "ImagePullBackOff", "0 to 255", "image=IMAGE")
	}
	for text, want := range map[string]string{
		"Ready image=":                 `"" is not an image`,
		"Ready image=db:":              `"db:" is not an image`,
		"Ready container=a mesage=b":   `"a mesage=b" cannot be the name of a container`,
		`Ready message="open`:          "must end on its line",
		`Ready message="C:\dir"`:       "for a backslash",
		`Ready message="closed" later`: `"later" follows a quoted value`,
	} {
		_, err := kubelet.ParseRules(text)
		kit.WantError(t, err, want)
	}
}

func TestAnyRulesSurviveTheirText(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 2000 {
		var want kubelet.Rules
		for range 1 + random.IntN(3) {
			rule := kubelet.Rule{
				State: kubelet.State(pick("Ready", "Pending", "Unready", "CrashLoopBackOff", "ImagePullBackOff", "OOMKilled", "Manual", fmt.Sprint("Exited:", random.IntN(256)))),
				Image: pick("", "db", "localhost:5000/a/b:1", "[::1]:5000/db"), Container: pick("", "a", "image"),
			}
			for range random.IntN(6) {
				rule.Message += pick(" ", ";", "\n", "\r", `"`, "'", `\`, ",", "image=", " container=a", "é", "\u00a0", "\x00", "%s", "word")
			}
			want = want.With(rule)
		}
		got, err := kubelet.ParseRules(want.String())
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("%q: got %q and %v", want, got, err)
		}
		// A damaged text may mean something else, but it must be read to its end.
		damaged := strings.Replace(want.String(), pick(`"`, "=", " ", ";"), pick("", "'", "\xff"), 1)
		if rules, err := kubelet.ParseRules(damaged); err == nil && len(rules) == 0 {
			t.Fatalf("%q was taken for no rules", damaged)
		}
	}
}

func TestWhatARuleReplaces(t *testing.T) {
	const before = "Unready; Pending image=db; Ready container=a"
	for added, want := range map[string]string{
		"OOMKilled image=docker.io/library/db": "Unready; Ready container=a; OOMKilled image=docker.io/library/db",
		"OOMKilled image=db container=a":       before + "; OOMKilled image=db container=a",
		"OOMKilled":                            "Pending image=db; OOMKilled",
		"Ready":                                "Ready",
	} {
		annotations := map[string]string{kubelet.StateAnnotation: before}
		if set(annotations, added); annotations[kubelet.StateAnnotation] != want {
			t.Errorf("after %s: got %q, want %q", added, annotations[kubelet.StateAnnotation], want)
		}
	}
}
