package binaries

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
)

// Sideload installs a release from an envtest archive. What the archive lacks,
// which is usually kube-controller-manager, is fetched.
func (f *Fetcher) Sideload(ctx context.Context, selector Selector, archive io.Reader) (Set, error) {
	v, ok := selector.exact()
	if !ok {
		return Set{}, errors.New("sideload needs the archive's exact version, such as 1.34.1")
	}
	if err := f.checkPlatform(); err != nil {
		return Set{}, err
	}
	tx, err := f.Store.begin(ctx, Release{Version: v, Platform: f.Platform}, f.Status)
	if err != nil {
		return Set{}, err
	}
	defer tx.end()
	job, err := tx.newJob(Release{Version: v, Platform: f.Platform})
	if err != nil {
		return Set{}, err
	}
	if err := f.limits.extract(archive, job, allNames()); isFull(err) {
		return Set{}, writeError(err)
	} else if err != nil {
		return Set{}, fmt.Errorf("the input is not a usable .tar.gz: %w", err)
	}
	if len(job.missing(allNames())) == len(allNames()) {
		return Set{}, fmt.Errorf("the archive holds none of %s", strings.Join(allNames(), ", "))
	}
	if err := job.keepWorking(ctx, allNames()); err != nil {
		return Set{}, err
	}
	if err := f.complete(ctx, job, Names(), f.InstalledOnly); err != nil {
		// Standard input cannot be read again, so keep what it gave for the next try.
		_, keepErr := job.commit()
		return Set{}, errors.Join(err, keepErr)
	}
	return job.commit()
}
