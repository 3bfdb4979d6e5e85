// Package binaries finds, fetches, checks and stores etcd, kube-apiserver,
// kubectl, kube-controller-manager and kube-scheduler.
package binaries

import (
	"cmp"
	"fmt"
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
	// alsoShelves are other tools' folders of versions. Binaries are copied from them, and they are never written to.
	alsoShelves []string
	// told has the sources' failures that the user has been told of.
	told []string
}

// NewFetcher returns a Fetcher for this platform, set up from the variables.
func NewFetcher(getenv func(string) string, defaultIndexURL string) (*Fetcher, error) {
	f := &Fetcher{
		Store:         defaultStore(getenv("KCM_BIN_DIR")),
		Platform:      Native(),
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

// sources makes the sources on first use, because the caller may change the exported fields until then.
func (f *Fetcher) sources() []source {
	if f.made == nil {
		all := map[string]source{
			"release": &releaseSource{
				indexURL: f.IndexURL, releaseURL: f.releaseURL, verify: !f.SkipChecksums,
				downloader: newDownloader(f.limits, f.Status),
			},
			"conda": &condaSource{status: f.Status, native: Native()},
			"build": buildSource{status: f.Status},
		}
		for _, name := range f.sourceNames {
			f.made = append(f.made, all[name])
		}
	}
	return f.made
}
