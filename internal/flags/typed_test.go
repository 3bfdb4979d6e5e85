package flags

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

func TestTypedFlagsKeepTheirValuesAndReplaceTheDefaults(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 500 {
		var typed, want []string
		for range 1 + random.IntN(4) {
			value := pick("=A=true,B_c=false", "=/a b/c_d ", "=", "=--x", "")
			typed = append(typed, pick("", "-", "--", " ")+pick("some-flag", "some_flag")+value)
			if value == "" {
				value = "=true"
			}
			want = append(want, "--some-flag"+value)
		}
		args := envtest.EmptyArguments()
		err := SetTyped(args, typed)
		if got := args.AsStrings(map[string][]string{"some-flag": {"default"}}); err != nil || !slices.Equal(got, want) {
			t.Fatalf("%q gave %q, %v; want %q", typed, got, err, want)
		}
	}
}

func TestWhatASuiteAppendsIsAppendedByTheCommand(t *testing.T) {
	suite, command := envtest.EmptyArguments().Append("disable-admission-plugins", "Priority").Set("v", "2"), envtest.EmptyArguments()
	err := SetTyped(command, Given{Configured: suite}.Typed())
	defaults := map[string][]string{"disable-admission-plugins": {"ServiceAccount"}, "v": {"0"}}
	if got, want := command.AsStrings(defaults), suite.AsStrings(defaults); err != nil || !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestWhatIsNoFlagIsRefused(t *testing.T) {
	for _, text := range []string{"", "--", "=true", "feature-gates A=true", "SomeGate=true"} {
		if err := SetTyped(envtest.EmptyArguments(), []string{text}); err == nil || !strings.Contains(err.Error(), "NAME=VALUE") {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestLacking(t *testing.T) {
	suite := Given{
		Configured: envtest.EmptyArguments().Append("feature-gates", "B=true, A=true", "A=true,C=true").Enable("profiling").Disable("v"),
		Legacy:     []string{"--cert-dir={{ .CertDir }}", "--token-auth-file", "tokens"},
	}
	got := Lacking(suite.Typed(), []string{"feature-gates=A=true", "feature-gates=C=false,B=true", "profiling=true"})
	if want := []string{"feature-gates+=A=true,C=true", "token-auth-file=tokens"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
