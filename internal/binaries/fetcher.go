// Package binaries finds, fetches, checks and stores etcd, kube-apiserver,
// kubectl, kube-controller-manager and kube-scheduler.
package binaries

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"

	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

const (
	defaultSources    = "release,conda,build"
	defaultReleaseURL = "https://dl.k8s.io/release"
)

// A Fetcher fills a Store from its sources. It is not safe for concurrent use,
// but any number of them, in any processes, may share a Store.
type Fetcher struct {
	Store    Store
	Platform Platform
	IndexURL string
	// InstalledOnly forbids fetching.
	InstalledOnly bool
	// Force fetches even what is installed.
	Force bool
	// SkipChecksums accepts downloads unverified.
	SkipChecksums bool
	Status        Status

	getenv      func(string) string
	sourceNames []string
	releaseURL  string
	limits      limits
	made        []source
	// alsoShelves are searched for binaries to copy, and never written to.
	alsoShelves []string
}

// NewFetcher returns a Fetcher for this platform, set up from the variables.
func NewFetcher(getenv func(string) string, defaultIndexURL string) (*Fetcher, error) {
	f := &Fetcher{
		Store:         defaultStore(getenv("KCM_BIN_DIR")),
		Platform:      Host(),
		IndexURL:      cmp.Or(getenv("KCM_INDEX_URL"), defaultIndexURL),
		InstalledOnly: getenv("ENVTEST_INSTALLED_ONLY") != "",
		Status:        PlainStatus{Out: os.Stderr},
		getenv:        getenv,
		releaseURL:    cmp.Or(getenv("KCM_RELEASE_URL"), defaultReleaseURL),
		limits:        defaultLimits(),
	}
	if theirs, err := envtest.SetupEnvtestDefaultBinaryAssetsDirectory(); err == nil {
		f.alsoShelves = []string{theirs}
	}
	for _, variable := range []string{"KCM_INDEX_URL", "KCM_RELEASE_URL"} {
		if value := getenv(variable); value != "" {
			if _, err := parseURL(value); err != nil {
				return nil, fmt.Errorf("%s: %w", variable, err)
			}
		}
	}
	var err error
	f.sourceNames, err = parseSources(getenv("KCM_SOURCES"))
	return f, err
}

func parseSources(text string) ([]string, error) {
	known := strings.Split(defaultSources, ",")
	var names []string
	for _, name := range strings.FieldsFunc(strings.ToLower(text), func(r rune) bool { return r == ',' || r == ';' || unicode.IsSpace(r) }) {
		if !slices.Contains(known, name) {
			return nil, fmt.Errorf("KCM_SOURCES: unknown source %q; list any of %s", name, strings.Join(known, ", "))
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return known, nil
	}
	return names, nil
}

// sources are made on first use, when the exported fields are settled.
func (f *Fetcher) sources() []source {
	if f.made == nil {
		all := map[string]source{
			"release": &releaseSource{
				indexURL: f.IndexURL, releaseURL: f.releaseURL, verify: !f.SkipChecksums,
				downloader: newDownloader(f.limits, f.Status),
			},
			"conda": &condaSource{status: f.Status},
			"build": buildSource{status: f.Status},
		}
		for _, name := range f.sourceNames {
			f.made = append(f.made, all[name])
		}
	}
	return f.made
}

// Status tells a person what a fetch is doing.
type Status interface {
	Say(message string)
	// Transfer announces a download, and returns a writer that is given its
	// bytes. size is -1 when unknown.
	Transfer(name string, size int64) io.WriteCloser
}

// PlainStatus reports in whole lines, for logs.
type PlainStatus struct{ Out io.Writer }

// Say writes one line.
func (s PlainStatus) Say(message string) { _, _ = fmt.Fprintln(s.Out, "kcmenv:", message) }

// Transfer writes one line.
func (s PlainStatus) Transfer(name string, size int64) io.WriteCloser {
	if size >= 1<<20 {
		name += fmt.Sprintf(" (%d MiB)", size>>20)
	}
	s.Say("downloading " + name)
	return discard{io.Discard}
}

type discard struct{ io.Writer }

func (discard) Close() error { return nil }
