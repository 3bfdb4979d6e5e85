package testkit

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"sigs.k8s.io/yaml"
)

// The binaries that envtest's archives lack.
const (
	Manager   = "kube-controller-manager"
	Scheduler = "kube-scheduler"
)

// Files are binaries' contents, by name.
type Files map[string][]byte

// RealVersion returns the version of the real binaries.
func RealVersion(t testing.TB) string {
	t.Helper()
	output, err := exec.Command(filepath.Join(assets, "kube-apiserver"), "--version").Output()
	Must(t, err)
	return strings.TrimPrefix(strings.TrimSpace(string(output)), "Kubernetes v")
}

// RealFiles returns the named real binaries.
func RealFiles(t testing.TB, names ...string) Files {
	t.Helper()
	files := Files{}
	for _, name := range names {
		files[name] = []byte(ReadFile(t, filepath.Join(assets, name)))
	}
	return files
}

// Wrappers returns scripts that run the named real binaries, which are too large to copy for each test.
func Wrappers(names ...string) Files {
	files := Files{}
	for _, name := range names {
		files[name] = []byte("#!/bin/sh\nexec '" + filepath.Join(assets, name) + "' \"$@\"\n")
	}
	return files
}

// Script returns a stand-in that only reports a version. It serves where a test
// is about the transfer or the choice of version, and runs no cluster.
func Script(name, version string) string {
	prefix := map[string]string{"etcd": "etcd Version: 3.6.4 for ", "kubectl": "Client Version: v"}[name]
	if prefix == "" {
		prefix = "Kubernetes v"
	}
	return fmt.Sprintf("#!/bin/sh\necho '%s%s'\n", prefix, version)
}

// Scripts returns stand-ins for all four binaries.
func Scripts(version string) Files {
	files := Files{}
	for _, name := range []string{"etcd", "kube-apiserver", "kubectl", Manager} {
		files[name] = []byte(Script(name, version))
	}
	return files
}

// Archive packs files as envtest's archives are, after any extra entries.
func Archive(t testing.TB, files Files, extra ...tar.Header) []byte {
	t.Helper()
	var packed bytes.Buffer
	zipped, err := gzip.NewWriterLevel(&packed, gzip.NoCompression)
	Must(t, err)
	archive := tar.NewWriter(zipped)
	for _, header := range extra {
		Must(t, archive.WriteHeader(&header))
		_, err := archive.Write(make([]byte, header.Size))
		Must(t, err)
	}
	for name, content := range files {
		Must(t, archive.WriteHeader(&tar.Header{Name: "controller-tools/envtest/" + name, Mode: 0o755, Size: int64(len(content))}))
		_, err := archive.Write(content)
		Must(t, err)
	}
	Must(t, archive.Close())
	Must(t, zipped.Close())
	return packed.Bytes()
}

// A Fault answers the nth request for a file in the mirror's place, and reports whether it did.
type Fault func(w http.ResponseWriter, r *http.Request, content []byte, n int) bool

// A Mirror stands in, on loopback, for the envtest index and the release host.
type Mirror struct {
	URL, IndexURL string

	mu       sync.Mutex
	files    Files
	index    index
	requests map[string]int
	faults   map[string]Fault
}

// An index has each release's archives by name.
type index map[string]map[string]indexEntry

type indexEntry struct {
	Hash     string `json:"hash"`
	SelfLink string `json:"selfLink"`
}

// NewMirror starts an empty mirror.
func NewMirror(t testing.TB) *Mirror {
	t.Helper()
	m := &Mirror{files: Files{"/index.yaml": []byte("releases:\n")}, index: index{}, requests: map[string]int{}, faults: map[string]Fault{}}
	server := httptest.NewServer(m)
	t.Cleanup(server.Close)
	m.URL, m.IndexURL = server.URL, server.URL+"/index.yaml"
	return m
}

// Env returns the variables that point kcmenv at the mirror.
func (m *Mirror) Env() []string {
	return []string{"KCM_SOURCES=release", "KCM_INDEX_URL=" + m.IndexURL, "KCM_RELEASE_URL=" + m.URL}
}

// Offline returns the variables that point kcmenv at a loopback port which refuses connections.
func Offline(t testing.TB) []string {
	t.Helper()
	closed := httptest.NewServer(nil)
	closed.Close()
	return (&Mirror{URL: closed.URL, IndexURL: closed.URL + "/index.yaml"}).Env()
}

// Setenv sets variables of the form NAME=value for the test.
func Setenv(t testing.TB, variables ...string) {
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// Publish adds a release for this platform.
func (m *Mirror) Publish(t testing.TB, version string, files Files) {
	t.Helper()
	m.PublishFor(t, version, runtime.GOOS+"/"+runtime.GOARCH, files)
}

// PublishIndexed is Publish for a release that the index must list, whichever patch it is.
func (m *Mirror) PublishIndexed(t testing.TB, version string, files Files) {
	t.Helper()
	m.publish(t, version, runtime.GOOS+"/"+runtime.GOARCH, files, true)
}

// indexedPatches are the releases in envtest's real index, apart from each minor's first.
var indexedPatches = []string{"1.30.2", "1.30.3", "1.34.1", "1.36.2"}

// PublishFor adds a release as the real hosts do. Only some releases have an
// envtest archive, so for any other, etcd goes into that of the minor's first.
func (m *Mirror) PublishFor(t testing.TB, version, platform string, files Files) {
	t.Helper()
	parts := strings.SplitN(version, ".", 3)
	first := parts[0] + "." + parts[1] + ".0"
	indexed := strings.HasPrefix(version, first) || slices.Contains(indexedPatches, version)
	m.publish(t, version, platform, files, indexed)
	if etcd, given := files["etcd"]; given && !indexed {
		others := Scripts(first)
		others["etcd"] = etcd
		m.publish(t, first, platform, others, true)
	}
}

// publish serves every binary but etcd as a download of its own, and if indexed, envtest's three as an archive.
func (m *Mirror) publish(t testing.TB, version, platform string, files Files, indexed bool) {
	t.Helper()
	archived := Files{}
	for name, content := range files {
		if name != Manager && name != Scheduler {
			archived[name] = content
		}
		if name != "etcd" {
			path := fmt.Sprintf("/v%s/bin/%s/%s", version, platform, name)
			m.Put(path, content)
			m.Put(path+".sha256", fmt.Appendf(nil, "%x", sha256.Sum256(content)))
		}
	}
	if indexed && len(archived) > 0 {
		m.PublishArchive(version, platform, Archive(t, archived))
	}
}

// PublishArchive adds any bytes to the index, with their true hash.
func (m *Mirror) PublishArchive(version, platform string, archive []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	name := fmt.Sprintf("envtest-v%s-%s.tar.gz", version, strings.ReplaceAll(platform, "/", "-"))
	m.files["/"+name] = archive
	if m.index["v"+version] == nil {
		m.index["v"+version] = map[string]indexEntry{}
	}
	m.index["v"+version][name] = indexEntry{Hash: fmt.Sprintf("%x", sha512.Sum512(archive)), SelfLink: m.URL + "/" + name}
	m.files["/index.yaml"], _ = yaml.Marshal(map[string]index{"releases": m.index}) // Strings always marshal.
}

// Put serves content at a path.
func (m *Mirror) Put(path string, content []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[path] = content
}

// Break sets the fault for paths that end in suffix.
func (m *Mirror) Break(suffix string, fault Fault) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.faults[suffix] = fault
}

// Requests counts the requests for paths that end in suffix.
func (m *Mirror) Requests(suffix string) (count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for path, n := range m.requests {
		if strings.HasSuffix(path, suffix) {
			count += n
		}
	}
	return count
}

func (m *Mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	m.requests[r.URL.Path]++
	n := m.requests[r.URL.Path]
	content, exists := m.files[r.URL.Path]
	var fault Fault
	for suffix, f := range m.faults {
		if strings.HasSuffix(r.URL.Path, suffix) {
			fault = f
		}
	}
	m.mu.Unlock()
	switch {
	case fault != nil && fault(w, r, content, n):
	case !exists:
		http.NotFound(w, r)
	default:
		w.Header().Set("Content-Length", strconv.Itoa(len(content)))
		_, _ = w.Write(content)
	}
}

// SendHalf promises all of content, and sends half.
func SendHalf(w http.ResponseWriter, content []byte) {
	w.Header().Set("Content-Length", strconv.Itoa(len(content)))
	_, _ = w.Write(content[:len(content)/2])
	_ = http.NewResponseController(w).Flush()
}
