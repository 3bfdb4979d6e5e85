package binaries

import (
	"bytes"
	"context"
	"crypto"
	_ "crypto/sha256" // Registers crypto.SHA256.
	_ "crypto/sha512" // Registers crypto.SHA512.
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

var errChecksum = errors.New("checksum mismatch")

// releaseSource downloads envtest's archives and Kubernetes' official binaries.
type releaseSource struct {
	indexURL, releaseURL string
	verify               bool
	downloader           *downloader

	// The index is downloaded at most once, even if that fails.
	index         index
	indexErr      error
	indexLocation *url.URL
}

func (*releaseSource) name() string { return "release" }

func (s *releaseSource) offers(ctx context.Context, _ Platform) ([]Release, error) {
	index, err := s.loadIndex(ctx)
	return slices.Collect(maps.Keys(index)), err
}

// fetch prefers the envtest archive, but the index lists few patch releases. The release
// host has each patch's binaries, and any archive of a version nearby has an etcd that fits.
func (s *releaseSource) fetch(ctx context.Context, job job, names []string) error {
	archived := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !slices.Contains(envtestNames(), name) })
	var (
		errs    []error
		archive Release
	)
	if len(archived) > 0 {
		var err error
		if archive, err = s.nearestArchive(ctx, job.release); err == nil && archive == job.release {
			err = s.fetchArchive(ctx, job, archive, archived)
		}
		errs = append(errs, err)
	}
	asked, absent := 0, 0
	for _, name := range job.missing(names) {
		if name == Etcd || isFinal(errors.Join(errs...)) {
			continue
		}
		err := s.fetchBare(ctx, job, name)
		if asked, errs = asked+1, append(errs, err); isLacking(err) {
			absent++
		}
	}
	if archive == job.release || archive == (Release{}) || !slices.Contains(names, Etcd) || isFinal(errors.Join(errs...)) {
		return errors.Join(errs...)
	}
	if asked > 0 && absent == asked {
		return errors.Join(append(errs, postponedError{s.unlisted(job.release)})...)
	}
	s.downloader.status.Say(fmt.Sprintf("envtest has no archive of %s, so etcd comes from that of %s", job.release.Version, archive.Version))
	return errors.Join(append(errs, s.fetchArchive(ctx, job, archive, []string{Etcd}))...)
}

// A postponedError says that a source has etcd, but gives it only once the other binaries have
// been found. The version may be mistyped, and must then fail without a large download.
type postponedError struct{ error }

// nearestArchive returns the release itself if the index lists it, and otherwise the closest one that it does.
func (s *releaseSource) nearestArchive(ctx context.Context, release Release) (Release, error) {
	index, err := s.loadIndex(ctx)
	if err != nil {
		return Release{}, err
	}
	nearest, found := index.nearest(release)
	if !found {
		return Release{}, s.unlisted(release)
	}
	return nearest, nil
}

func (s *releaseSource) unlisted(release Release) error {
	return fmt.Errorf("%s lists no archive of %s for %s", redact(s.indexLocation), release.Version, release.Platform)
}

func (s *releaseSource) loadIndex(ctx context.Context) (index, error) {
	if s.index != nil || s.indexErr != nil {
		return s.index, s.indexErr
	}
	location, err := parseURL(s.indexURL)
	if err != nil {
		return nil, fmt.Errorf("the index URL is %w", err)
	}
	content, err := s.read(ctx, location, s.downloader.limits.index)
	if err == nil {
		if s.index, err = parseIndex(content); err != nil {
			err = fmt.Errorf("%s: %w", redact(location), err)
		}
	}
	s.indexLocation, s.indexErr = location, err
	return s.index, s.indexErr
}

// fetchArchive stages the named binaries from the archive of a release that the index lists.
func (s *releaseSource) fetchArchive(ctx context.Context, job job, listed Release, names []string) error {
	entry := s.index[listed]
	location, err := s.indexLocation.Parse(entry.SelfLink)
	if err != nil {
		return fmt.Errorf("%s has a malformed selfLink for %s", redact(s.indexLocation), listed.Version)
	}
	shareCredentials(s.indexLocation, location)
	// It is unpacked in another folder, so that the job gets nothing from an archive that is broken halfway.
	scratch, err := job.tx.newJob(job.release)
	if err != nil {
		return err
	}
	archivePath := filepath.Join(scratch.dir, "archive")
	if err := s.save(ctx, location, archivePath, crypto.SHA512, entry.Hash); err != nil {
		return err
	}
	archive, err := os.Open(archivePath)
	if err != nil {
		return err
	}
	defer archive.Close()
	if err := s.downloader.limits.extract(archive, scratch, names); err != nil {
		return fmt.Errorf("%s: %w", redact(location), err)
	}
	var errs []error
	for _, name := range names {
		if err := os.Rename(scratch.path(name), job.path(name)); err != nil {
			errs = append(errs, fmt.Errorf("%s holds no regular file named %s", redact(location), name))
		}
	}
	return errors.Join(errs...)
}

func (s *releaseSource) read(ctx context.Context, location *url.URL, limit int64) ([]byte, error) {
	var content bytes.Buffer
	err := s.downloader.get(ctx, location, limit, func(body io.Reader, _ int64) error {
		content.Reset()
		return copyAtMost(&content, body, limit)
	})
	return content.Bytes(), err
}

// save streams a download to a file while hashing it, and keeps it only if it matches.
func (s *releaseSource) save(ctx context.Context, location *url.URL, to string, algorithm crypto.Hash, want string) error {
	limits := s.downloader.limits
	return s.downloader.get(ctx, location, limits.file, func(body io.Reader, size int64) error {
		hash, progress := algorithm.New(), s.downloader.status.Transfer(path.Base(location.Path), size)
		defer progress.Close()
		if err := limits.writeFile(to, io.TeeReader(body, io.MultiWriter(hash, progress))); err != nil {
			return err
		}
		if got := hex.EncodeToString(hash.Sum(nil)); s.verify && !strings.EqualFold(got, want) {
			return errors.Join(fmt.Errorf("%w: the download's %s is %s, but %q was published; nothing was installed, so check the mirror or proxy and try again",
				errChecksum, algorithm, got, want), os.Remove(to))
		}
		return nil
	})
}
