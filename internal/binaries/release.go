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

const maxChecksumFile = 1 << 10

var errChecksum = errors.New("checksum mismatch")

// releaseSource downloads envtest's archives and Kubernetes' official binaries.
type releaseSource struct {
	indexURL, releaseURL string
	verify               bool
	downloader           *downloader

	// The index is asked for once, so that a dead host costs one wait.
	index    index
	indexErr error
}

func (*releaseSource) name() string { return "release" }

func (s *releaseSource) offers(ctx context.Context, _ Platform) ([]Release, error) {
	index, err := s.loadIndex(ctx)
	return slices.Collect(maps.Keys(index)), err
}

func (s *releaseSource) fetch(ctx context.Context, job job, names []string) error {
	var errs []error
	isBare := func(name string) bool { return !slices.Contains(envtestNames(), name) }
	if archived := slices.DeleteFunc(slices.Clone(names), isBare); len(archived) > 0 {
		errs = append(errs, s.fetchArchive(ctx, job, archived))
	}
	for _, name := range names {
		if isBare(name) && !errors.Is(errors.Join(errs...), errChecksum) {
			errs = append(errs, s.fetchBare(ctx, job, name))
		}
	}
	return errors.Join(errs...)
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
	s.indexErr = err
	return s.index, s.indexErr
}

func (s *releaseSource) fetchArchive(ctx context.Context, job job, names []string) error {
	index, err := s.loadIndex(ctx)
	if err != nil {
		return err
	}
	indexURL, _ := parseURL(s.indexURL) // loadIndex has parsed it.
	entry, listed := index[job.release]
	if !listed {
		return fmt.Errorf("%s lists no archive of %s for %s", redact(indexURL), job.release.Version, job.release.Platform)
	}
	location, err := indexURL.Parse(entry.SelfLink)
	if err != nil {
		return fmt.Errorf("%s has a malformed selfLink for %s", redact(indexURL), job.release.Version)
	}
	shareCredentials(indexURL, location)
	// Unpacking apart keeps a broken archive's first files out of the job.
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

// fetchBare downloads a binary that envtest's archives lack.
func (s *releaseSource) fetchBare(ctx context.Context, job job, name string) error {
	platform := job.release.Platform
	base, err := parseURL(s.releaseURL)
	if err != nil {
		return err
	}
	noOfficial := fmt.Errorf("there is no official %s for %s, only for Linux on amd64, arm64, ppc64le and s390x; "+
		"keep build in KCM_SOURCES to compile one", name, platform)
	official := platform.OS == "linux" && slices.Contains([]string{"amd64", "arm64", "ppc64le", "s390x"}, platform.Arch)
	// A mirror may hold builds of its own.
	if !official && s.releaseURL == defaultReleaseURL {
		return noOfficial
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
	if !official && isAbsent(err) {
		return noOfficial
	}
	return err
}

func (s *releaseSource) read(ctx context.Context, location *url.URL, limit int64) ([]byte, error) {
	var content bytes.Buffer
	err := s.downloader.get(ctx, location, limit, func(body io.Reader, _ int64) error {
		content.Reset()
		return copyAtMost(&content, body, limit)
	})
	return content.Bytes(), err
}

// readChecksum takes bare hex, or the "hex  name" that sha256sum writes for a mirror.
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
