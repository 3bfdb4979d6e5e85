//go:build unix

package main

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// buildSetupEnvtest builds the version in go.mod. A copy of that file takes its extra dependencies.
func buildSetupEnvtest(t *testing.T) string {
	dir := t.TempDir()
	for _, name := range []string{"go.mod", "go.sum"} {
		kit.WriteFile(t, filepath.Join(dir, name), kit.ReadFile(t, filepath.Join(kit.Root(), name)))
	}
	program := filepath.Join(dir, "setup-envtest")
	kit.Go(t, "build", "-mod=mod", "-modfile", filepath.Join(dir, "go.mod"), "-o", program, "sigs.k8s.io/controller-runtime/tools/setup-envtest")
	return program
}

func TestAgreesWithSetupEnvtest(t *testing.T) {
	t.Parallel()
	theirs := buildSetupEnvtest(t)
	mirror, _, env := mirrored(t, "1.32.0", "1.34.1", "1.34.0", "1.33.0", "1.35.0", "1.36.0-rc.1")
	// The selectors need more patches to choose from than the real index has.
	for _, version := range []string{"1.33.2", "1.34.3"} {
		mirror.PublishIndexed(t, version, kit.Scripts(version))
	}
	mirror.PublishFor(t, "1.31.0", "plan9/arm", kit.Scripts("1.31.0"))
	parent := t.TempDir()
	theirStore, ourStore := filepath.Join(parent, "theirs", "it's bin"), filepath.Join(parent, "ours", "it's bin")
	t.Cleanup(func() {
		newCall(t, theirs, nil, "cleanup", "--bin-dir", theirStore, "--os", "*", "--arch", "*").succeeds()
	})
	// Each line finds the stores as the one before left them.
	for _, line := range []string{
		"use latest-on-disk", "use 1.34.0", "use 1.34", "use 1.34.x", "use ~1.34.1", "use 1.34.x!", "use <1.33", "use <=1.33", "use 1.33.0", "use 1.33.*",
		"use latest-on-disk", "-i use", "use -i 1.35", "use latest", "use", "use --force 1.34", "use 1.30", "use 1.34.2", "use 1.31", "use 1.31 --os plan9 --arch arm",
		"use --use-env", "use --verify=false 1.34.1", "list", "list 1.34", "list -i --os * --arch *", "cleanup <1.34", "list -i", "cleanup", "list -i",
	} {
		for _, format := range []string{"path", "env"} {
			args := append(strings.Fields(line), "--index", mirror.IndexURL, "-p", format, "--bin-dir")
			want, got := newCall(t, theirs, env, append(args, theirStore)...), kcmenvCall(t, env, append(args, ourStore)...)
			wantStatus, gotStatus := want.status(), got.status()
			// setup-envtest cannot read the names of pre-releases, and reports removals in any order.
			wantLines := slices.Sorted(strings.Lines(strings.ReplaceAll(want.stdout.String(), filepath.Join(parent, "theirs"), filepath.Join(parent, "ours"))))
			if gotLines := slices.Sorted(strings.Lines(got.stdout.String())); gotStatus != wantStatus || !slices.Equal(gotLines, wantLines) {
				t.Errorf("%s -p %s: got %d %q, want %d %q\n%s", line, format, gotStatus, gotLines, wantStatus, wantLines, &got.stderr)
			}
		}
	}

	// Theirs leaves a read-only folder without a controller manager.
	newCall(t, theirs, env, "use", "1.34.1", "--index", mirror.IndexURL, "--bin-dir", theirStore).succeeds()
	downloads := mirror.Requests(".tar.gz")
	completing := asOrdinaryUser(t, filepath.Dir(theirStore), env, "use", "1.34", "--bin-dir", theirStore, "-p", "path")
	if dir := completing.succeeds(); dir != folderOf(theirStore, "1.34.1") || mirror.Requests(".tar.gz") != downloads {
		t.Errorf("got %s and another download, want their folder completed", dir)
	}
	wantFourBinaries(t, folderOf(theirStore, "1.34.1"))
}

// asOrdinaryUser runs a copy of the command in dir, which that user is given.
func asOrdinaryUser(t *testing.T, dir string, env []string, args ...string) *call {
	program := filepath.Join(dir, "kcmenv-copy")
	if _, err := os.Stat(program); err != nil {
		kit.WriteFile(t, program, kit.ReadFile(t, kcmenvCall(t, nil).Path))
	}
	c := newCall(t, program, slices.Concat([]string{"HOME=" + dir, "TMPDIR=" + dir}, env), args...)
	kit.AsOrdinaryUser(t, c.Cmd, dir)
	return c
}

func TestOutputIsSafeForAnyPath(t *testing.T) {
	t.Parallel()
	_, _, env := mirrored(t, "1.34.1")
	const relative = "a 'b' \"c\" $(touch run) `d`\n\\e"
	use := kcmenvCall(t, env, "use", "v1.34", "--bin-dir", relative, "-p", "env")
	// The command is told its real working folder, and on macOS the temporary one is a link.
	dir, err := filepath.EvalSymlinks(t.TempDir())
	kit.Must(t, err)
	use.Dir = dir
	output, err := exec.Command("sh", "-c", `eval "$1"; printf %s "$KUBEBUILDER_ASSETS"`, "sh", use.succeeds()).Output()
	if want := folderOf(filepath.Join(use.Dir, relative), "1.34.1"); err != nil || string(output) != want {
		t.Errorf("got %q, %v; want %q", output, err, want)
	}
	kit.WantText(t, use.stderr.String(), "kcmenv: downloading kube-controller-manager\n")
}

func TestVariables(t *testing.T) {
	t.Parallel()
	_, store, env := mirrored(t, "1.33.0", "1.34.1")
	for variable, want := range map[string]string{"ENVTEST_K8S_VERSION=1.33": folderOf(store, "1.33.0"), "ENVTEST_USE_ENV=1": kit.Assets()} {
		if got := kcmenvCall(t, append(env, variable), "use", "-p", "path").succeeds(); got != want {
			t.Errorf("with %s got %s, want %s", variable, got, want)
		}
	}
	kcmenvCall(t, append(env, "ENVTEST_INSTALLED_ONLY=true"), "use", "1.34").fails("ENVTEST_INSTALLED_ONLY")
	kit.WantText(t, kcmenvCall(t, env, "use", "latest-on-disk").succeeds(), "Version: 1.33.0\nOS/Arch: "+runtime.GOOS, "\nPath: "+store)
}

func TestSideload(t *testing.T) {
	t.Parallel()
	mirror, store, env := mirrored(t)
	sideload := func(version string, files kit.Files) *call {
		c := kcmenvCall(t, env, "sideload", version, "-p", "path")
		c.Stdin = bytes.NewReader(kit.Archive(t, files))
		return c
	}
	wantFourBinaries(t, sideload("1.33.0", kit.Scripts("1.33.0")).succeeds())
	sideload("1.33.1", kit.Scripts("1.33.0")).fails("reports version 1.33.0")
	sideload("1.33.1", kit.Files{"README": nil}).fails("holds none of")
	if mirror.Requests("") > 0 {
		t.Error("a complete archive needed the network")
	}

	three := kit.Scripts("1.34.1")
	manager := kit.Files{kit.Manager: three[kit.Manager]}
	delete(three, kit.Manager)
	sideload("1.34.1", three).fails("no source has kube-controller-manager")
	if got := kit.Entries(t, filepath.Join(store, "k8s")); len(got) != 1 {
		t.Errorf("k8s holds %v, want only the complete folder", got)
	}
	mirror.Publish(t, "1.34.1", manager)
	wantFourBinaries(t, kcmenvCall(t, env, "use", "1.34", "-p", "path").succeeds())
}

func TestNamedStoreThatIsReadOnly(t *testing.T) {
	t.Parallel()
	_, _, env := mirrored(t, "1.34.1")
	home, env := t.TempDir(), append(env, "KCM_BIN_DIR=")
	locked := filepath.Join(home, "locked")
	kit.Must(t, os.Mkdir(locked, 0o555))
	// A folder that the user has named is never replaced by another.
	asOrdinaryUser(t, home, env, "use", "--bin-dir", locked).fails("permission denied", "KCM_BIN_DIR")
	wantFourBinaries(t, asOrdinaryUser(t, home, append(env, "HOME=", "KCM_BIN_DIR=store"), "use", "-p", "path").succeeds())

	// A warm store may be read-only, and one that is not can be deleted.
	shell := func(script string) {
		c := newCall(t, "sh", nil, "-c", script)
		kit.AsOrdinaryUser(t, c.Cmd, home)
		c.succeeds()
	}
	shell("cp -R store frozen && chmod -R a-w frozen && rm -rf store")
	wantFourBinaries(t, asOrdinaryUser(t, home, env, "use", "1.34", "--bin-dir", "frozen", "-p", "path").succeeds())
	shell("chmod -R u+w frozen")
}

func TestHomeThatIsReadOnlyOrUnset(t *testing.T) {
	t.Parallel()
	for _, home := range []string{"HOME=/", "HOME="} {
		mirror, _, env := mirrored(t, "1.34.1")
		tmp := t.TempDir()
		call := func(args ...string) *call { return asOrdinaryUser(t, tmp, append(env, "KCM_BIN_DIR=", home), args...) }
		first := call("use", "-p", "path")
		dir := first.succeeds()
		wantFourBinaries(t, dir)
		fallback := filepath.Dir(filepath.Dir(dir))
		kit.WantText(t, first.stderr.String(), "keeping the binaries in "+fallback, "KCM_BIN_DIR")
		if info, err := os.Stat(fallback); err != nil || info.Mode().Perm() != 0o700 || filepath.Dir(fallback) != tmp {
			t.Fatalf("%s is not a private folder in %s: %v", fallback, tmp, err)
		}
		if again := call("use", "-p", "path").succeeds(); again != dir || mirror.Requests(".tar.gz") != 1 {
			t.Errorf("got %s and %d downloads, want the same folder and one", again, mirror.Requests(".tar.gz"))
		}
		kit.WantText(t, call("use", "--inject", "-p", "path").succeeds(), fallback)

		// Binaries that another user could have replaced are not run.
		kit.Must(t, os.Chmod(fallback, 0o777))
		call("use").fails(fallback, "mode 0700", "KCM_BIN_DIR")
		kit.Must(t, os.Chmod(fallback, 0o700))

		kit.WantText(t, call("list", "-i").succeeds(), "1.34.1")
		call("cleanup").succeeds()
		if got := kit.Entries(t, filepath.Dir(dir)); len(got) > 0 {
			t.Errorf("cleanup left %v", got)
		}
	}
}

// An image's build, or one sudo, leaves a store that the user can only read.
func TestDefaultStoreThatIsReadOnly(t *testing.T) {
	t.Parallel()
	_, _, env := mirrored(t, "1.34.0", "1.34.1")
	home := t.TempDir()
	call := func(args ...string) *call { return asOrdinaryUser(t, home, append(env, "KCM_BIN_DIR="), args...) }
	warm := call("use", "1.34.0", "-p", "path").succeeds()
	root := filepath.Dir(filepath.Dir(warm))
	chmod := func(mode string) { newCall(t, "chmod", nil, "-R", mode, root).succeeds() }
	chmod("a-w")
	defer chmod("u+w")
	if got := call("use", "1.34.0", "-p", "path").succeeds(); got != warm {
		t.Errorf("got %s, want %s", got, warm)
	}
	other := call("use", "1.34.1", "-p", "path")
	dir := other.succeeds()
	kit.WantText(t, other.stderr.String(), root, "permission denied")
	if status := call("cleanup").status(); status == 0 || len(kit.Entries(t, dir)) > 0 {
		t.Errorf("got status %d, want a failure for the read-only store, and %s removed", status, dir)
	}
}

func TestUseWithNoVersionAndNoNetwork(t *testing.T) {
	t.Parallel()
	_, store, env := mirrored(t, "1.34.1", "1.35.0")
	offline := slices.Concat(env, kit.Offline(t))
	kcmenvCall(t, offline, "use").fails("refused")
	kcmenvCall(t, env, "use", "1.34").succeeds()
	use := kcmenvCall(t, offline, "use", "-p", "path")
	if got := use.succeeds(); got != folderOf(store, "1.34.1") {
		t.Errorf("got %s, want the installed version", got)
	}
	kit.WantText(t, use.stderr.String(), "refused", "using 1.34.1, which is installed")
	if got := kcmenvCall(t, env, "use", "-p", "path").succeeds(); got != folderOf(store, "1.35.0") {
		t.Errorf("with the network back, got %s, want the newest", got)
	}
}

func TestEightProcessesOnAnEmptyStoreWithOneKilled(t *testing.T) {
	t.Parallel()
	mirror, store, env := mirrored(t)
	version, files := kit.RealVersion(t), kit.Wrappers("kube-apiserver", "kubectl", kit.Manager)
	maps.Copy(files, kit.RealFiles(t, "etcd"))
	mirror.PublishIndexed(t, version, files)
	halfway := make(chan struct{})
	mirror.Break(".tar.gz", func(w http.ResponseWriter, r *http.Request, content []byte, n int) bool {
		if n == 1 {
			kit.SendHalf(w, content)
			close(halfway)
			<-r.Context().Done()
		}
		return n == 1
	})
	victim := kcmenvCall(t, env, "use", version).begin()
	<-halfway
	var others []*call
	for range 7 {
		others = append(others, kcmenvCall(t, env, "use", version, "-p", "path").begin())
	}
	for _, other := range others {
		other.stderr.AwaitLine(t, "waiting for another process")
	}
	if got := kit.Entries(t, filepath.Join(store, "k8s")); len(got) > 0 {
		t.Errorf("k8s holds %v in the middle of a download", got)
	}
	kit.Must(t, victim.Process.Kill())
	victim.fails()

	for _, other := range others {
		if got := other.succeeds(); got != folderOf(store, version) {
			t.Errorf("got %s", got)
		}
	}
	wantFourBinaries(t, folderOf(store, version))
	if got := fmt.Sprint(mirror.Requests(".tar.gz"), mirror.Requests(kit.Manager), kit.Entries(t, filepath.Join(store, ".kcmenv", "staging"))); got != "2 1 []" {
		t.Errorf("got the archive downloads, binary downloads and leftovers %s, want 2 1 []", got)
	}
}
