package binaries

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	setsFolder = "k8s"
	// workFolder starts with a dot because a kubebuilder project keeps the
	// kcmenv command itself in the same folder.
	workFolder = ".kcmenv"
)

// A Store is where binaries are kept. docs/architecture.md describes the layout,
// which every later release must be able to open.
type Store struct {
	// sets holds the complete version folders, and work holds everything else.
	sets, work string
	// err is why the store has no folder. It is reported only when one is needed.
	err error
	// fallback is the root of a second store, for a user whose cache folder cannot be written to.
	// Only the default store has one.
	fallback string
}

// StoreAt returns the store under root, as setup-envtest's --bin-dir names it.
func StoreAt(root string) Store {
	root, err := filepath.Abs(root)
	return Store{sets: filepath.Join(root, setsFolder), work: filepath.Join(root, workFolder), err: err}
}

// storeOfSets returns a store whose version folders are directly in dir, as
// envtest's DownloadBinaryAssets lays them out.
func storeOfSets(dir string) Store {
	dir, err := filepath.Abs(dir)
	if filepath.Base(dir) == setsFolder {
		return StoreAt(filepath.Dir(dir))
	}
	return Store{sets: dir, work: filepath.Join(dir, workFolder), err: err}
}

func defaultStore(root string) Store {
	if root != "" {
		return StoreAt(root)
	}
	cache, err := os.UserCacheDir()
	s := StoreAt(filepath.Join(cache, "kcmenv"))
	if err != nil {
		s = Store{err: fmt.Errorf("there is no folder to keep binaries in (%w); set KCM_BIN_DIR, or pass --bin-dir", err)}
	}
	s.fallback = filepath.Join(os.TempDir(), fmt.Sprint("kcmenv-store-", os.Getuid()))
	return s
}

// makeFallback creates the fallback store, unless somebody else has taken its name.
func (s Store) makeFallback() (Store, error) {
	if err := os.Mkdir(s.fallback, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return Store{}, fmt.Errorf("the temporary folder cannot be used instead: %w", err)
	} else if !process.IsPrivate(s.fallback) {
		return Store{}, fmt.Errorf("%s cannot be used instead, because it is not a folder of yours with mode 0700", s.fallback)
	}
	return StoreAt(s.fallback), nil
}

// places returns the store, and its fallback if that exists. Programs are run from
// the fallback, so it counts only if no other user can have put anything there.
func (s Store) places() (places []Store) {
	if s.err == nil {
		places = append(places, Store{sets: s.sets, work: s.work})
	}
	if process.IsPrivate(s.fallback) {
		places = append(places, StoreAt(s.fallback))
	}
	return places
}

// unusable returns why there is nowhere to keep binaries, or nil.
func (s Store) unusable() error {
	if s.fallback != "" {
		return nil
	}
	return s.err
}

// spare holds the version folders that cannot go beside setup-envtest's: incomplete
// ones, and those whose name is taken there by a folder that cannot be changed.
func (s Store) spare() string { return filepath.Join(s.work, "spare") }

// standIns holds the folders that "use --inject" prints.
func (s Store) standIns() string { return filepath.Join(s.work, "inject") }

func (s Store) staging() string { return filepath.Join(s.work, "staging") }

// ownShelves returns the "shelves": the folders that hold version folders, in order of preference.
func (s Store) ownShelves() []string { return []string{s.sets, s.spare()} }

// shelves returns the store's own shelves, and then those of its fallback.
func (s Store) shelves() (shelves []string) {
	for _, place := range s.places() {
		shelves = append(shelves, place.ownShelves()...)
	}
	return shelves
}

// releasesIn lists the version folders that have files of all the given names.
func releasesIn(shelves, names []string) []Release {
	var releases []Release
	for _, shelf := range shelves {
		entries, _ := os.ReadDir(shelf) // A shelf that cannot be read offers nothing.
		for _, entry := range entries {
			release, ok := parseRelease(entry.Name())
			if ok && hasFiles(filepath.Join(shelf, entry.Name()), names, release.Platform) {
				releases = append(releases, release)
			}
		}
	}
	return sortReleases(releases)
}

// installed lists the releases that have the named binaries, and those that
// setup-envtest would count as installed here.
func (s Store) installed(names []string) []Release {
	releases := releasesIn(s.shelves(), names)
	if s.err == nil {
		releases = append(releases, releasesIn([]string{s.sets}, envtestNames())...)
	}
	return sortReleases(releases)
}

// find returns a folder with the named binaries in working order. It takes no
// lock and writes nothing, so a warm store may be read-only.
func (s Store) find(ctx context.Context, release Release, names []string) (string, bool) {
	for _, shelf := range s.shelves() {
		if dir := filepath.Join(shelf, release.folder()); holds(ctx, dir, names, release) {
			return dir, true
		}
	}
	return "", false
}

func writeError(err error) error {
	return fmt.Errorf("cannot write to the binary store: %w; set KCM_BIN_DIR (or --bin-dir, or BinaryAssetsDirectory) to a writable folder with 1 GiB free", err)
}

func isFull(err error) bool { return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) }

func isReadOnly(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS)
}
