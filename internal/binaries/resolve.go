package binaries

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"strings"
	"time"
)

const (
	// legacyAssets is where envtest looks when nothing is configured.
	legacyAssets = "/usr/local/kubebuilder/bin"
	// oldestMinor is the oldest Kubernetes 1.x whose controller manager is supported.
	oldestMinor = 30
)

// A Request is an Environment's settings that concern binaries.
type Request struct {
	// Paths holds the preset paths, by the binary's name.
	Paths map[string]string
	// The rest are the Environment's fields of similar names.
	AssetsDirectory   string
	Download          bool
	Version, IndexURL string
	// StartTimeout, if it is long, also gives a binary longer to tell its version.
	StartTimeout time.Duration
	// NoManager is set when no controller is selected.
	NoManager bool
}

// A Result tells what to run.
type Result struct {
	// Paths has each binary by name. kubectl's may not exist, as in envtest.
	Paths map[string]string
	// Server is the API server's version, and Manager the controller manager's.
	Server, Manager Version
}

// Resolve finds the binaries in envtest's order, and fetches those that nobody named.
func (f *Fetcher) Resolve(ctx context.Context, request Request) (Result, error) {
	f.IndexURL = cmp.Or(request.IndexURL, f.IndexURL)
	if request.Download {
		var set Set
		err := f.inDownloadStore(request, func() (err error) {
			set, err = f.useRequested(ctx, request, !request.NoManager)
			return err
		})
		return resultOf(set), err
	}

	result := Result{Paths: map[string]string{}}
	for _, name := range envtestNames() {
		path, origin := f.locate(request, name)
		if err := runnable(name, path); err != nil && origin == "" {
			path = ""
		} else if err != nil && name != Kubectl {
			return Result{}, misnamed(err, origin)
		}
		result.Paths[name] = path
	}
	_, explicit := f.named(request, ControllerManager)

	if result.Paths[APIServer] == "" {
		set, err := f.useRequested(ctx, request, !request.NoManager && explicit == "")
		if err != nil {
			return Result{}, err
		}
		result.fill(set)
		if request.NoManager || explicit == "" {
			return result, nil
		}
	}

	beside, err := f.ResolveBeside(ctx, request, result.Paths[APIServer])
	if err != nil {
		return Result{}, err
	}
	maps.Copy(result.Paths, beside.Paths)
	result.Server, result.Manager = beside.Server, beside.Manager
	if result.Paths[Etcd] == "" {
		set, err := f.use(ctx, result.Server.series(), []string{Etcd, Kubectl})
		if err != nil {
			return Result{}, err
		}
		result.Paths[Etcd], result.Paths[Kubectl] = set.Path(Etcd), cmp.Or(result.Paths[Kubectl], set.Path(Kubectl))
	}
	return result, nil
}

// ResolveBeside finds or fetches the controller manager for a kube-apiserver.
func (f *Fetcher) ResolveBeside(ctx context.Context, request Request, server string) (Result, error) {
	result := Result{Paths: map[string]string{APIServer: server}}
	// Each probe costs a process start, so they run side by side.
	probing, cancel := WithPatience(ctx, request.StartTimeout)
	defer cancel()
	manager := f.lookFor(probing, request, ControllerManager, server)
	if !request.NoManager {
		go manager.version()    //nolint:errcheck // The result is read below.
		defer manager.version() //nolint:errcheck // This waits for the goroutine.
	}
	var err error
	if result.Server, err = probe(probing, APIServer, server); err != nil {
		return Result{}, fmt.Errorf("cannot run %s: %w", APIServer, err)
	}
	if !request.NoManager {
		result.Paths[ControllerManager], result.Manager, err = f.settle(ctx, manager, result.Server, server)
	}
	return result, err
}

func misnamed(err error, origin string) error {
	return fmt.Errorf("%w; correct %s, or unset it to have kcmenv fetch the binaries", err, origin)
}

func supported(server Version) error {
	if server.Major != 1 || server.Minor < oldestMinor {
		return fmt.Errorf("the API server is Kubernetes %s, and kcmenv supports 1.%d and later; "+
			"use a newer version, or set KCM_CONTROLLERS=none and KCM_NODES=0 to run without controllers", server, oldestMinor)
	}
	return nil
}

// inDownloadStore calls fetch with BinaryAssetsDirectory as the store, since envtest downloads to it.
// If that folder cannot be written to, fetch is called again with kcmenv's store, and may copy from the folder.
func (f *Fetcher) inDownloadStore(request Request, fetch func() error) error {
	if request.AssetsDirectory == "" {
		return fetch()
	}
	own := f.Store
	f.Store = storeOfSets(request.AssetsDirectory)
	err, theirs := fetch(), f.Store.shelves()
	if f.Store = own; !isReadOnly(err) {
		return err
	}
	f.alsoShelves = append(theirs, f.alsoShelves...)
	return fetch()
}

func (f *Fetcher) selectorOf(request Request) (Selector, error) {
	text, origin := request.Version, "DownloadBinaryAssetsVersion"
	if text == "" {
		text, origin = f.getenv("ENVTEST_K8S_VERSION"), "ENVTEST_K8S_VERSION"
	}
	selector, err := ParseSelector(text)
	if err != nil {
		return Selector{}, fmt.Errorf("%s: %w", origin, err)
	}
	return selector, nil
}

func (f *Fetcher) useRequested(ctx context.Context, request Request, withManager bool) (Set, error) {
	selector, err := f.selectorOf(request)
	if err != nil {
		return Set{}, err
	}
	if !withManager {
		return f.use(ctx, selector, envtestNames())
	}
	v, err := f.choose(ctx, selector, Names())
	if err != nil {
		return Set{}, err
	}
	if err := supported(v); err != nil {
		return Set{}, err
	}
	return f.useChosen(ctx, selector, v, Names())
}

func resultOf(set Set) Result {
	result := Result{Paths: map[string]string{}}
	result.fill(set)
	return result
}

func (r *Result) fill(set Set) {
	for _, name := range Names() {
		r.Paths[name] = cmp.Or(r.Paths[name], set.Path(name))
	}
	r.Server, r.Manager = set.Version, set.Version
}

var presetFields = map[string]string{
	Etcd:              "ControlPlane.Etcd.Path",
	APIServer:         "ControlPlane.APIServer.Path",
	Kubectl:           "ControlPlane.KubectlPath",
	ControllerManager: "ControllerManager.Path",
}

// named returns the path that a setting gives this one binary, and that setting. Here and in locate,
// a stand-in is replaced by its real binary. Otherwise two garbage collectors would run side by side.
func (f *Fetcher) named(r Request, name string) (path, origin string) {
	if path := seeThrough(r.Paths[name]); path != "" {
		return path, presetFields[name]
	}
	if path := seeThrough(f.getenv(assetVariable(name))); path != "" {
		return path, assetVariable(name)
	}
	return "", ""
}

func assetVariable(name string) string {
	return "TEST_ASSET_" + strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
}

// locate returns where envtest would look, and the setting that says so, if any.
func (f *Fetcher) locate(r Request, name string) (path, origin string) {
	if path, origin := f.named(r, name); origin != "" {
		return path, origin
	}
	dir := legacyAssets
	if named := AssetsFolder(f.getenv); named != "" {
		dir, origin = named, "KUBEBUILDER_ASSETS"
	} else if r.AssetsDirectory != "" {
		dir, origin = r.AssetsDirectory, "BinaryAssetsDirectory"
	}
	return seeThrough(filepath.Join(dir, name)), origin
}

func runnable(name, path string) error {
	if _, err := exec.LookPath(path); err != nil {
		return fmt.Errorf("there is no runnable %s at %s (%w)", name, path, rootCause(err))
	}
	return nil
}
