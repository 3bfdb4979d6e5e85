package binaries

import (
	"context"
	"slices"
)

// fetchMatching returns a folder with the named binary, of the API server's minor version.
// It prefers the same patch, but takes another that is installed or that an earlier source has.
func (f *Fetcher) fetchMatching(ctx context.Context, name string, server Version) (Set, error) {
	if set, found := f.installedMatching(ctx, name, server); found {
		return set, nil
	}
	names := []string{name}
	wanted := describe(names, server.series(), f.Platform)
	if f.InstalledOnly {
		return Set{}, forbidden("the store lacks a working "+wanted, names)
	}
	tx, err := f.Store.begin(ctx, Release{Version: server, Platform: f.Platform}, f.Status)
	if err != nil {
		return Set{}, err
	}
	defer tx.end()
	if set, found := f.installedMatching(ctx, name, server); found {
		return set, nil
	}

	var failed failures
	try := func(src source, v Version) (Set, error) {
		job, err := tx.newJob(Release{Version: v, Platform: f.Platform})
		if err != nil {
			return Set{}, err
		}
		if err := job.takeFrom(ctx, src, names); len(job.missing(names)) > 0 {
			return Set{}, failed.add(ctx, src, err)
		}
		return job.commit()
	}
	for _, src := range f.sources() {
		f.tell(failed)
		if set, err := try(src, server); set.Dir != "" || err != nil {
			return set, err
		}
		// Another patch from this source is better than a long build of the exact one.
		others, err := f.offered(ctx, src, server.series())
		if fatal := failed.add(ctx, src, err); fatal != nil {
			return Set{}, fatal
		}
		if len(others) > 0 && others[0] != server {
			if set, err := try(src, others[0]); set.Dir != "" || err != nil {
				return set, err
			}
		}
	}
	return Set{}, failed.error(wanted, name)
}

func (f *Fetcher) installedMatching(ctx context.Context, name string, server Version) (Set, bool) {
	names := []string{name}
	installed := server.series().filter(f.versionsOf(releasesIn(f.Store.shelves(), names)))
	for _, v := range slices.Insert(installed, 0, server) {
		release := Release{Version: v, Platform: f.Platform}
		if dir, found := f.Store.find(ctx, release, names); found {
			return Set{Release: release, Dir: dir}, true
		}
	}
	return Set{}, false
}
