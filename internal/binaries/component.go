package binaries

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
)

// A candidate is a kube-controller-manager or kube-scheduler that may not exist, or may not fit the API server.
type candidate struct {
	name, path string
	// setting is the field or variable that named this binary, if any. A named binary that does
	// not fit is an error, where any other is replaced.
	setting string
	version func() (Version, error)
}

// lookFor takes the binary that a setting names, or else looks in the asset folder, and then beside the API server.
func (f *Fetcher) lookFor(probing context.Context, request Request, name, server string) candidate {
	c := candidate{name: name}
	_, c.setting = f.named(request, name)
	c.path, _ = f.locate(request, name)
	if c.setting == "" && server != "" && runnable(name, c.path) != nil {
		c.path = filepath.Join(filepath.Dir(server), name)
	}
	c.version = sync.OnceValues(func() (Version, error) {
		if err := runnable(name, c.path); err != nil {
			return Version{}, err
		}
		return probe(probing, name, c.path)
	})
	return c
}

// settle accepts the candidate, or gets a binary that matches the API server.
func (f *Fetcher) settle(ctx context.Context, c candidate, server Version, serverPlace string) (string, Version, error) {
	if err := supported(server); err != nil {
		return "", Version{}, err
	}
	v, err := c.version()
	behind := server.Minor - v.Minor
	if err == nil && (v.Major != server.Major || behind < 0 || behind > 1) {
		err = fmt.Errorf("%s is version %s", c.path, v)
	}
	if err == nil {
		return c.path, v, nil
	} else if c.setting != "" {
		return "", Version{}, fmt.Errorf("%w, but the API server %s is version %s and needs a %s of the same minor or one older; "+
			"correct %s, or unset it to have a matching one fetched", err, serverPlace, server, c.name, c.setting)
	}
	set, err := f.fetchMatching(ctx, c.name, server)
	if err != nil {
		return "", Version{}, err
	}
	return set.Path(c.name), set.Version, nil
}

// ResolveManager finds a controller manager for an API server that is already
// running at address, and reports serverVersion.
func (f *Fetcher) ResolveManager(ctx context.Context, request Request, serverVersion, address string) (string, Version, error) {
	server, ok := upstreamVersion("Kubernetes " + serverVersion)
	if !ok {
		return "", Version{}, fmt.Errorf("the API server at %s reports the unreadable version %q", address, serverVersion)
	}
	probing, cancel := WithPatience(ctx, request.StartTimeout)
	defer cancel()
	return f.settle(ctx, f.lookFor(probing, request, ControllerManager, ""), server, address)
}

// ResolveScheduler finds a kube-scheduler for the API server that Resolve has found.
func (f *Fetcher) ResolveScheduler(ctx context.Context, request Request, found Result) (path string, err error) {
	server := found.Paths[APIServer]
	if request.Download {
		if err := supported(found.Server); err != nil {
			return "", err
		}
		err = f.inDownloadStore(request, func() error {
			set, err := f.fetchMatching(ctx, Scheduler, found.Server)
			path = set.Path(Scheduler)
			return err
		})
		return path, err
	}
	probing, cancel := WithPatience(ctx, request.StartTimeout)
	defer cancel()
	path, _, err = f.settle(ctx, f.lookFor(probing, request, Scheduler, server), found.Server, server)
	return path, err
}

// InstalledManager returns the path of the controller manager that a test would run, or "" if that
// is not on the disk. It fetches and copies nothing.
func (f *Fetcher) InstalledManager(ctx context.Context) string {
	if path, setting := f.named(Request{}, ControllerManager); setting != "" {
		return path
	}
	f.InstalledOnly = true
	if server, origin := f.locate(Request{}, APIServer); origin != "" || runnable(APIServer, server) == nil {
		found, _ := f.ResolveBeside(ctx, Request{}, server) // The path is empty after a failure.
		return found.Paths[ControllerManager]
	}
	selector, err := f.selectorOf(Request{})
	if err != nil {
		return ""
	}
	for _, v := range f.local(selector, Names(), true) {
		if path := f.onDisk(ctx, Release{Version: v, Platform: f.Platform}, ControllerManager); path != "" {
			return path
		}
	}
	return ""
}
