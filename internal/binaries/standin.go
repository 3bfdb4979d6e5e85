package binaries

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

const (
	// standInList is the file that marks a folder of stand-ins. It is a JSON object that gives the
	// real binary behind each of them. A path may be relative to the folder. An empty one means
	// that the binary is found through the usual variables and the store.
	standInList = ".kcmenv-stand-ins.json"
	// InjectFolder is the name of the folder that "kcmenv inject" makes for its stand-ins.
	InjectFolder = "stand-ins"
	// maxLinks keeps a loop of links, or of stand-ins, from going on for ever.
	maxLinks = 16
)

// A StandIn is the kcmenv program under the name of etcd, kube-apiserver or kubectl. A launcher,
// such as plain envtest, runs it in place of that binary.
type StandIn struct {
	Name, Dir string
	// real is "" if the variables and the store are to supply the binary.
	real string
}

// FindStandIn reports whether a program is a stand-in, or a link to one.
func FindStandIn(program string) (StandIn, bool) {
	path, err := exec.LookPath(program)
	for links := 0; err == nil && links < maxLinks; links++ {
		s := StandIn{Name: filepath.Base(path)}
		if s.Dir, err = filepath.EvalSymlinks(filepath.Dir(path)); err != nil {
			break
		}
		var behind map[string]string
		if list, err := os.ReadFile(filepath.Join(s.Dir, standInList)); err == nil && json.Unmarshal(list, &behind) == nil {
			if target, listed := behind[s.Name]; listed {
				s.real = relativeTo(s.Dir, target)
				return s, true
			}
		}
		path, err = os.Readlink(path)
		path = relativeTo(s.Dir, path)
	}
	return StandIn{}, false
}

func relativeTo(dir, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(dir, path)
}

// seeThrough returns the real binary behind a stand-in, or "" if it names none. Any other path comes back as it is.
func seeThrough(path string) string {
	for range maxLinks {
		s, found := FindStandIn(path)
		if !found {
			break
		}
		path = s.real
	}
	return path
}

// AssetsFolder returns KUBEBUILDER_ASSETS, or "" if it is only "kcmenv inject" that has set it.
func AssetsFolder(getenv func(string) string) string {
	dir := getenv("KUBEBUILDER_ASSETS")
	if s, found := FindStandIn(filepath.Join(dir, APIServer)); found && filepath.Base(s.Dir) == InjectFolder {
		return ""
	}
	return dir
}

// Locate returns the real binary behind a stand-in. If that is on the disk, Locate does not run it
// to check it, because the launcher's start time-out is running. set is empty unless the store was used.
func (f *Fetcher) Locate(ctx context.Context, request Request, s StandIn) (path string, set Set, _ error) {
	if !request.Download {
		path, origin := f.locate(request, s.Name)
		if s.real != "" {
			path, origin = seeThrough(s.real), "the folder "+s.Dir
		}
		if err := runnable(s.Name, path); err == nil {
			return path, Set{}, nil
		} else if s.real != "" {
			return "", Set{}, fmt.Errorf("%w; correct %s, or run \"kcmenv use --inject\" again if that made %s", err, assetVariable(s.Name), origin)
		} else if origin != "" {
			return "", Set{}, misnamed(err, origin)
		}
	}
	selector, err := f.selectorOf(request)
	if err != nil {
		return "", Set{}, err
	}
	if v, err := f.choose(ctx, selector, Names()); err == nil {
		for _, shelf := range f.Store.shelves() {
			set.Release = Release{Version: v, Platform: f.Platform}
			if set.Dir = filepath.Join(shelf, set.folder()); hasFiles(set.Dir, envtestNames(), f.Platform) {
				return set.Path(s.Name), set, nil
			}
		}
	}
	set, err = f.useRequested(ctx, request, !request.NoManager)
	return set.Path(s.Name), set, err
}

// LinkStandIns fills a new folder with links to program, and returns the variables that make
// envtest launch them. If one of those variables already names a binary, its stand-in runs that one.
func LinkStandIns(dir, program string, getenv func(string) string) (variables []string, _ error) {
	behind := map[string]string{}
	errs := []error{os.Mkdir(dir, 0o700)}
	for _, name := range envtestNames() {
		if behind[name] = seeThrough(getenv(assetVariable(name))); behind[name] != "" {
			// The launcher may run in another folder. A binary that is missing is reported when it is needed.
			if found, err := exec.LookPath(behind[name]); err == nil {
				behind[name], _ = filepath.Abs(found)
			}
		}
		errs = append(errs, os.Symlink(program, filepath.Join(dir, name)))
		variables = append(variables, assetVariable(name)+"="+filepath.Join(dir, name))
	}
	return variables, errors.Join(append(errs, writeStandInList(dir, behind))...)
}

func writeStandInList(dir string, behind map[string]string) error {
	list, err := json.Marshal(behind)
	return errors.Join(err, os.WriteFile(filepath.Join(dir, standInList), list, 0o644))
}

// InstallStandIns returns a folder in the store whose etcd and kube-apiserver are stand-ins for
// those of set. It holds a copy of program, because that may be temporary, as under "go run".
// Its links are relative, so that the store can be moved.
func (f *Fetcher) InstallStandIns(ctx context.Context, set Set, program string) (Set, error) {
	in := func(store Store) Set {
		return Set{Release: set.Release, Dir: filepath.Join(store.standIns(), set.folder())}
	}
	content, err := os.ReadFile(program)
	if err != nil {
		return Set{}, fmt.Errorf("read the kcmenv program: %w", err)
	}
	for _, store := range f.Store.places() {
		if in(store).leadsTo(set, content) {
			return in(store), nil
		}
	}
	tx, err := f.Store.begin(ctx, set.Release, f.Status)
	if err != nil {
		return Set{}, err
	}
	defer tx.end()
	staged, err := tx.stage()
	if err != nil {
		return Set{}, err
	}
	standIns := in(tx.store)
	if err := errors.Join(stageStandIns(staged, standIns, set, content), os.MkdirAll(tx.store.standIns(), 0o755)); err != nil {
		return Set{}, writeError(err)
	} else if err := moveInto(staged, standIns.Dir); err != nil {
		return Set{}, writeError(err)
	}
	return standIns, nil
}

// leadsTo reports whether a folder of stand-ins is up to date. Nothing is written then, so the store may be read-only.
func (s Set) leadsTo(set Set, program []byte) bool {
	installed, _ := os.ReadFile(s.Path(APIServer)) // A missing one differs too.
	behind, err := os.Stat(seeThrough(s.Path(APIServer)))
	wanted, _ := os.Stat(set.Path(APIServer))
	return err == nil && os.SameFile(behind, wanted) && bytes.Equal(installed, program)
}

func stageStandIns(staged string, standIns, set Set, program []byte) error {
	toSet, err := filepath.Rel(standIns.Dir, set.Dir)
	return errors.Join(err,
		os.WriteFile(filepath.Join(staged, APIServer), program, 0o755),
		os.Symlink(APIServer, filepath.Join(staged, Etcd)),
		os.Symlink(filepath.Join(toSet, Kubectl), filepath.Join(staged, Kubectl)),
		os.Symlink(filepath.Join(toSet, ControllerManager), filepath.Join(staged, ControllerManager)),
		writeStandInList(staged, map[string]string{Etcd: filepath.Join(toSet, Etcd), APIServer: filepath.Join(toSet, APIServer)}),
	)
}
