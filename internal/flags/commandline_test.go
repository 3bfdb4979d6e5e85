package flags

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func TestEverySpellingGivesTheSameValues(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 500 {
		var args []string
		want := map[string][]string{}
		for range random.IntN(8) {
			name, value := pick("cert-dir", "feature-gates", "secure-port"), pick("1", "A=true,B_c=false", "/a b/c_d", "x=--y")
			want[name] = append(want[name], value)
			spelled := pick("--", "-") + strings.ReplaceAll(name, "-", pick("-", "_"))
			if random.IntN(2) == 0 {
				args = append(args, spelled+"="+value)
			} else {
				args = append(args, spelled, value)
			}
			if random.IntN(3) == 0 {
				args = append(args, "--allow-privileged")
			}
		}
		given := FromCommandLine(Append(args, map[string]string{"cert-dir": "ours"}))
		want["cert-dir"] = append(want["cert-dir"], "ours")
		for name, values := range want {
			if got := given.Values(name); !slices.Equal(got, values) {
				t.Fatalf("%q gives %q for %s, want %q", args, got, name, values)
			}
		}
	}
}

func TestAsks(t *testing.T) {
	for args, want := range map[string]bool{
		"--version": true, "-version": true, "--v 2 --version=raw": true,
		"--version=false": false, "--name version": false, "--emulated-version=1.33": false, "": false,
	} {
		if got := FromCommandLine(strings.Fields(args)).Asks("version"); got != want {
			t.Errorf("%q: got %t", args, got)
		}
	}
}
