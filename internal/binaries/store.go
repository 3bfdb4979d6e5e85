package binaries

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	setsFolder = "k8s"
	// workFolder starts with a dot because a kubebuilder project keeps the
	// kcmenv command itself in the same folder.
	workFolder = ".kcmenv"

	lockPoll = 50 * time.Millisecond
)

// A Store is where binaries are kept. docs/binaries.md describes the layout,
// which every later release must be able to open.
type Store struct {
	sets, work string
	// err is why there is no store. It matters only once one is needed.
	err error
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
	if err != nil {
		return Store{err: fmt.Errorf("there is no folder to keep binaries in (%w); set KCM_BIN_DIR, or pass --bin-dir", err)}
	}
	return StoreAt(filepath.Join(cache, "kcmenv"))
}

// spare holds the version folders that do not belong in sets: incomplete ones,
// and those whose place there is taken by a folder that cannot be changed.
func (s Store) spare() string { return filepath.Join(s.work, "spare") }

// standIns holds the folders that "use --inject" prints.
func (s Store) standIns() string { return filepath.Join(s.work, "inject") }

func (s Store) staging() string { return filepath.Join(s.work, "staging") }

// shelves returns the folders that hold version folders, in order of preference.
func (s Store) shelves() []string {
	if s.err != nil {
		return nil
	}
	return []string{s.sets, s.spare()}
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
	if s.err != nil {
		return nil
	}
	return sortReleases(append(releasesIn(s.shelves(), names), releasesIn([]string{s.sets}, envtestNames())...))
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

// A transaction holds the lock of one minor version, and a staging folder.
// The lock covers the minor because the patch may be settled only under it.
type transaction struct {
	store Store
	lock  *flock.Flock
	guard *process.Guard
}

func (s Store) lockFor(key string) *flock.Flock {
	return flock.New(filepath.Join(s.work, key+".lock"), flock.SetPermissions(0o666))
}

func (s Store) begin(ctx context.Context, release Release, status Status) (*transaction, error) {
	if s.err != nil {
		return nil, s.err
	}
	if err := os.MkdirAll(s.staging(), 0o755); err != nil {
		return nil, writeError(err)
	}
	key := fmt.Sprintf("%d.%d-%s-%s", release.Version.Major, release.Version.Minor, release.Platform.OS, release.Platform.Arch)
	lock := s.lockFor(key)
	locked, err := lock.TryLock()
	if err == nil && !locked {
		status.Say(fmt.Sprintf("waiting for another process to finish fetching %s", key))
		_, err = lock.TryLockContext(ctx, lockPoll)
	}
	if ctx.Err() != nil {
		return nil, errors.Join(context.Cause(ctx), lock.Close())
	} else if err != nil {
		return nil, writeError(err)
	}
	s.sweep(key)
	guard, err := process.NewGuard(s.staging(), key+"_")
	if err != nil {
		return nil, errors.Join(writeError(err), lock.Close())
	}
	return &transaction{store: s, lock: lock, guard: guard}, nil
}

// sweep removes the staging folders of fetches that died, which are those whose
// lock is free or held by the caller. What resists is left for the next sweep.
func (s Store) sweep(heldKey string) {
	entries, _ := os.ReadDir(s.staging())
	for _, entry := range entries {
		key, _, _ := strings.Cut(entry.Name(), "_")
		lock := s.lockFor(key)
		if free, _ := lock.TryLock(); free || key == heldKey {
			_ = os.RemoveAll(filepath.Join(s.staging(), entry.Name()))
		}
		_ = lock.Close()
	}
}

func (t *transaction) end() {
	_ = t.guard.Close() // The next sweep retries.
	_ = t.lock.Close()
}

// stage returns a new, empty folder on the store's file system.
func (t *transaction) stage() (string, error) {
	dir, err := os.MkdirTemp(t.guard.Dir(), "")
	if err == nil {
		err = os.Chmod(dir, 0o755)
	}
	if err != nil {
		return "", writeError(err)
	}
	return dir, nil
}

// commit moves checked binaries to their place, and returns that folder.
func (t *transaction) commit(staged string, release Release) (string, error) {
	shelves := t.store.shelves()
	if !hasFiles(staged, Names(), release.Platform) {
		shelves = shelves[1:]
	}
	var err error
	for _, shelf := range shelves {
		dir := filepath.Join(shelf, release.folder())
		if err = moveInto(staged, dir); err == nil {
			return dir, nil
		} else if !isReadOnly(err) {
			break
		}
	}
	return "", writeError(err)
}

// moveInto renames a whole folder where it can. Otherwise it renames file by
// file, so that nobody who uses the existing folder finds a binary missing.
func moveInto(staged, dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	if info, err := os.Lstat(dir); errors.Is(err, fs.ErrNotExist) {
		return os.Rename(staged, dir)
	} else if err == nil && info.Mode()&fs.ModeSymlink != 0 {
		return fmt.Errorf("%s links to a folder of somebody else's: %w", dir, fs.ErrPermission)
	}
	_ = os.Chmod(dir, 0o755) // setup-envtest leaves it read-only. If that matters, the rename fails.
	entries, err := os.ReadDir(staged)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if err := os.Rename(filepath.Join(staged, entry.Name()), filepath.Join(dir, entry.Name())); err != nil {
			return err
		}
	}
	return nil
}

// remove takes a release's folders out in one step each, so that no half of one remains.
func (t *transaction) remove(release Release) error {
	for _, shelf := range append(t.store.shelves(), t.store.standIns()) {
		trash, err := t.stage()
		if err != nil {
			return err
		}
		dir := filepath.Join(shelf, release.folder())
		if info, err := os.Lstat(dir); err != nil {
			continue
		} else if info.IsDir() {
			_ = os.Chmod(dir, 0o755) // As in moveInto.
		}
		if err := os.Rename(dir, filepath.Join(trash, "removed")); err != nil {
			return writeError(err)
		}
	}
	return nil
}
