package binaries

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestIndexReadsBackWhatWasWritten(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 100 {
		want, text := index{}, "releases:\n"
		for minor := range 1 + random.IntN(5) {
			version := fmt.Sprintf("1.%d.%d%s", 30+minor, random.IntN(20), []string{"", "-alpha.1", "-rc.0"}[random.IntN(3)])
			release := Release{selectorVersion(t, version), Platform{OS: []string{"linux", "darwin"}[random.IntN(2)], Arch: "arm64"}}
			want[release] = indexEntry{Hash: fmt.Sprintf("a%x", random.Uint64()), SelfLink: "https://mirror.invalid/" + version}
			text += fmt.Sprintf("  v%s:\n    notes.txt: {}\n    envtest-v%s.tar.gz: {hash: %s, selfLink: %q}\n", version, release.folder(), want[release].Hash, want[release].SelfLink)
		}
		if got, err := parseIndex([]byte(text)); err != nil || !maps.Equal(got, want) {
			t.Fatalf("got %v, %v for:\n%s", got, err, text)
		}
	}
}

func TestTruncatedArchiveIsNeverAccepted(t *testing.T) {
	whole, random := kit.Archive(t, kit.Scripts("1.34.1")), rand.New(rand.NewPCG(5, 6))
	staging := job{release: Release{Platform: Native()}, dir: t.TempDir()}
	kit.Must(t, defaultLimits().extract(bytes.NewReader(whole), staging, Names()))
	kit.Must(t, defaultLimits().extract(bytes.NewReader(slices.Concat(whole, make([]byte, 512))), staging, Names()))
	for range 50 {
		if cut := random.IntN(len(whole)); defaultLimits().extract(bytes.NewReader(whole[:cut]), staging, Names()) == nil {
			t.Errorf("the first %d of %d bytes were accepted", cut, len(whole))
		}
	}
}

func FuzzIndex(f *testing.F) {
	f.Add([]byte("releases:\n  v1.34.1:\n    envtest-v1.34.1-linux-amd64.tar.gz: {hash: ab, selfLink: x}\n"))
	f.Add([]byte("releases: {v: {envtest-v1.99999999999999999999.0-a-b.tar.gz: null}}"))
	f.Fuzz(func(t *testing.T, content []byte) {
		parsed, err := parseIndex(content)
		if (err == nil) == (len(parsed) == 0) {
			t.Errorf("got %d releases and %v", len(parsed), err)
		}
		for release := range parsed {
			if again, ok := parseRelease(release.folder()); !ok || again != release || filepath.Base(release.folder()) != release.folder() {
				t.Errorf("%+v has the unusable folder %q", release, release.folder())
			}
		}
	})
}

func FuzzSelector(f *testing.F) {
	for _, seed := range []string{"v1.34", "~v1.34.1", "<=1.3!", "1.99999999999999999999", "1.34.1-rc.1+x"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		parsed, err := ParseSelector(text)
		if err != nil {
			return
		}
		if v, exact := parsed.exact(); exact && (!parsed.matches(v) || !filepath.IsLocal(Release{v, Native()}.folder())) {
			t.Errorf("%q gives the unusable version %q", text, v)
		}
	})
}

func FuzzArchive(f *testing.F) {
	// Few mutations get past gzip's checksum, so the tar stream is fuzzed bare too.
	zipped := kit.Archive(f, kit.Files{"etcd": []byte("x"), "../kubectl": []byte("y")})
	unzipper, err := gzip.NewReader(bytes.NewReader(zipped))
	kit.Must(f, err)
	bare, err := io.ReadAll(unzipper)
	kit.Must(f, err)
	f.Add(zipped, false)
	f.Add(bare, true)
	small := defaultLimits()
	small.file = 1 << 12
	parent := f.TempDir()
	f.Fuzz(func(t *testing.T, content []byte, isBare bool) {
		if isBare {
			var buffer bytes.Buffer
			zipper, _ := gzip.NewWriterLevel(&buffer, gzip.NoCompression)
			_, err := zipper.Write(content)
			kit.Must(t, errors.Join(err, zipper.Close()))
			content = buffer.Bytes()
		}
		staging := job{release: Release{Platform: Platform{OS: "linux"}}, dir: filepath.Join(parent, "staging")}
		kit.Must(t, os.Mkdir(staging.dir, 0o755))
		defer os.RemoveAll(staging.dir)
		_ = small.extract(bytes.NewReader(content), staging, Names())
		for _, name := range kit.Entries(t, staging.dir) {
			info, err := os.Lstat(filepath.Join(staging.dir, name))
			if err != nil || !slices.Contains(Names(), name) || !info.Mode().IsRegular() || info.Size() > small.file {
				t.Errorf("extracted %s: %v, %v", name, info, err)
			}
		}
		if got := kit.Entries(t, parent); len(got) != 1 {
			t.Errorf("wrote outside the folder: %v", got)
		}
	})
}
