package binaries

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	goversion "go/version"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// goEnv keeps the caller's workspace and build flags out of these builds.
func goEnv() []string {
	return []string{"GOWORK=off", "GOFLAGS=-mod=mod", "GO111MODULE=on", "CGO_ENABLED=0"}
}

func goTool() (string, error) {
	path, err := exec.LookPath("go")
	if err != nil {
		return "", errors.New("go is not on PATH")
	}
	return path, nil
}

// goQuery runs go in the root folder, so that no module of the caller's affects the answer.
func goQuery(ctx context.Context, args ...string) ([]byte, error) {
	tool, err := goTool()
	if err != nil {
		return nil, err
	}
	return toolOutput(ctx, filepath.VolumeName(tool)+string(filepath.Separator), goEnv(), tool, args...)
}

// goJSON is goQuery for a command that answers in JSON.
func goJSON[Answer any](ctx context.Context, args ...string) (answer Answer, _ error) {
	output, err := goQuery(ctx, args...)
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal(output, &answer); err != nil {
		return answer, fmt.Errorf("cannot read the answer of go %s: %w", strings.Join(args, " "), err)
	}
	return answer, nil
}

// A goModule is one version of a module, with what its go.mod says.
type goModule struct {
	path, version string
	// Go is the oldest Go that can build it.
	Go      string
	Replace []struct{ Old, New struct{ Path string } }
}

// An oldGoError says that the go on PATH cannot build a module.
type oldGoError struct {
	have   string
	module goModule
	// switching is why Go failed to get a newer toolchain, if it was allowed to try.
	switching error
}

func (e oldGoError) Error() string {
	need := fmt.Sprintf("%s is too old: %s %s needs Go %s", e.have, e.module.path, e.module.version, e.module.Go)
	if e.switching != nil {
		return fmt.Sprintf("%s; upgrade Go, since it cannot switch by itself: %v", need, e.switching)
	}
	return need + "; upgrade Go, or set GOTOOLCHAIN=auto"
}

// buildableModule looks a module up, and fails if it needs a newer Go than the go on PATH is or may switch to.
func buildableModule(ctx context.Context, path, version string) (goModule, error) {
	listed, err := goJSON[struct{ GoMod string }](ctx, "list", "-m", "-json", path+"@"+version)
	if err != nil {
		return goModule{}, err
	}
	// "go list" leaves out the module's Go version in the one case that matters, when that is too new.
	module, err := goJSON[goModule](ctx, "mod", "edit", "-json", listed.GoMod)
	if module.path, module.version = path, version; err != nil {
		return module, err
	}
	local, err := goJSON[struct{ GoVersion, GoToolchain string }](ctx, "env", "-json", "GOVERSION", "GOTOOLCHAIN")
	if err != nil {
		return module, err
	}
	// A Go with experiments turned on lists them after its version.
	have, _, _ := strings.Cut(local.GoVersion, " ")
	if !goversion.IsValid(have) || goversion.Compare(have, "go"+module.Go) >= 0 {
		return module, nil
	}
	tooOld := oldGoError{have: have, module: module}
	if strings.Contains(local.GoToolchain, "auto") || strings.Contains(local.GoToolchain, "path") {
		if tooOld.switching = switchGo(ctx, module.Go); tooOld.switching == nil {
			return module, nil
		}
	}
	return module, tooOld
}

func emptyGoMod(goVersion string) string { return "module throwaway\n\ngo " + goVersion + "\n" }

// switchGo has Go get the toolchain for a module that needs goVersion. A proxy may not serve it.
func switchGo(ctx context.Context, goVersion string) error {
	tool, err := goTool()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "kcmenv-go-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(emptyGoMod(goVersion)), 0o644); err != nil {
		return err
	}
	// This is a large download, so it has no time limit.
	_, err = runTool(ctx, dir, goEnv(), tool, "list", "-m")
	return err
}
