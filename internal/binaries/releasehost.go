package binaries

import (
	"context"
	"crypto"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const maxChecksumFile = 1 << 10

// A bareFile is one binary on the release host, with its published checksum.
type bareFile struct {
	location  *url.URL
	algorithm crypto.Hash
	sum       string
}

// prebuilt takes it for granted that the release host has the official binaries of a release that
// the index lists. It asks for the checksums of any others.
func (s *releaseSource) prebuilt(ctx context.Context, release Release, names []string) (bool, error) {
	_, listed := s.index[release]
	for _, name := range names {
		if name == Etcd || listed && (slices.Contains(envtestNames(), name) || isOfficial(name, release.Platform)) {
			continue
		}
		_, err := s.findBare(ctx, release, name, true)
		if isLacking(err) {
			return false, nil
		}
		if err != nil {
			return false, err
		}
	}
	return true, nil
}

// fetchBare downloads one binary from the release host, and verifies it.
func (s *releaseSource) fetchBare(ctx context.Context, job job, name string) error {
	platform := job.release.Platform
	file, err := s.findBare(ctx, job.release, name, s.verify)
	if err == nil {
		err = s.save(ctx, file.location, job.path(name), file.algorithm, file.sum)
	}
	// A bare 404 would suggest that the file is usually there.
	if !isOfficial(name, platform) && hasStatus(err, http.StatusNotFound) {
		return fmt.Errorf("the mirror lacks %s, and %w", redact(file.location), unofficialError{name, platform})
	}
	return err
}

// findBare returns the binary's location even if its checksum cannot be read.
func (s *releaseSource) findBare(ctx context.Context, release Release, name string, withSum bool) (bareFile, error) {
	platform := release.Platform
	base, err := parseURL(s.releaseURL)
	if err != nil {
		return bareFile{}, err
	}
	// A mirror may hold builds of its own, so only the official host is not asked.
	if !isOfficial(name, platform) && s.releaseURL == defaultReleaseURL {
		return bareFile{}, unofficialError{name, platform}
	}
	folder := base.JoinPath("v"+release.Version.String(), "bin", platform.OS, platform.Arch)
	name = fileName(name, platform)
	file := bareFile{location: folder.JoinPath(name), algorithm: crypto.SHA256}
	if !withSum {
		return file, nil
	}
	file.sum, err = s.readChecksum(ctx, folder.JoinPath(name+".sha256"), crypto.SHA256)
	if isAbsent(err) {
		if sum, err := s.readChecksum(ctx, folder.JoinPath(name+".sha512"), crypto.SHA512); err == nil {
			return bareFile{location: file.location, algorithm: crypto.SHA512, sum: sum}, nil
		}
	}
	return file, err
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

// isLacking reports whether the release host does not have a binary.
func isLacking(err error) bool { return isAbsent(err) || errors.As(err, &unofficialError{}) }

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
