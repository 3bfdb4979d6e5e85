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
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const maxChecksumFile = 1 << 10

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
		if asked, errs = asked+1, append(errs, err); isAbsent(err) || errors.As(err, &unofficialError{}) {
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

// fetchBare downloads one binary from the release host, and verifies it.
func (s *releaseSource) fetchBare(ctx context.Context, job job, name string) error {
	platform := job.release.Platform
	base, err := parseURL(s.releaseURL)
	if err != nil {
		return err
	}
	official := isOfficial(name, platform)
	// A mirror may hold builds of its own, so only the official host is not asked.
	if !official && s.releaseURL == defaultReleaseURL {
		return unofficialError{name, platform}
	}
	folder := base.JoinPath("v"+job.release.Version.String(), "bin", platform.OS, platform.Arch)
	file := fileName(name, platform)
	algorithm, sum := crypto.SHA256, ""
	if s.verify {
		if sum, err = s.readChecksum(ctx, folder.JoinPath(file+".sha256"), algorithm); isAbsent(err) {
			if other, otherErr := s.readChecksum(ctx, folder.JoinPath(file+".sha512"), crypto.SHA512); otherErr == nil {
				algorithm, sum, err = crypto.SHA512, other, nil
			}
		}
	}
	if err == nil {
		err = s.save(ctx, folder.JoinPath(file), job.path(name), algorithm, sum)
	}
	// A bare 404 would suggest that the file is usually there.
	if !official && hasStatus(err, http.StatusNotFound) {
		return fmt.Errorf("the mirror lacks %s, and %w", redact(folder.JoinPath(file)), unofficialError{name, platform})
	}
	return err
}

// isOfficial reports whether Kubernetes publishes a binary for a platform.
func isOfficial(name string, platform Platform) bool {
	if platform.OS == "linux" {
		return slices.Contains([]string{"amd64", "arm64", "ppc64le", "s390x"}, platform.Arch)
	}
	return name == Kubectl && slices.Contains([]string{"darwin/amd64", "darwin/arm64", "windows/amd64", "windows/arm64"}, platform.String())
}

// An unofficialError says that Kubernetes does not publish a binary for a platform.
type unofficialError struct {
	name     string
	platform Platform
}

func (e unofficialError) Error() string {
	return fmt.Sprintf("there is no official %s for %s; conda or build can provide it", e.name, e.platform)
}

func (s *releaseSource) read(ctx context.Context, location *url.URL, limit int64) ([]byte, error) {
	var content bytes.Buffer
	err := s.downloader.get(ctx, location, limit, func(body io.Reader, _ int64) error {
		content.Reset()
		return copyAtMost(&content, body, limit)
	})
	return content.Bytes(), err
}

// readChecksum accepts bare hex, as the official host serves it, or the "hex  name" that sha256sum writes.
func (s *releaseSource) readChecksum(ctx context.Context, location *url.URL, algorithm crypto.Hash) (string, error) {
	content, err := s.read(ctx, location, maxChecksumFile)
	if err != nil {
		return "", err
	}
	if fields := strings.Fields(string(content)); len(fields) > 0 {
		if _, err := hex.DecodeString(fields[0]); err == nil {
			return fields[0], nil
		}
	}
	return "", fmt.Errorf("%s holds no %s checksum", redact(location), algorithm)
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
