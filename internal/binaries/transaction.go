package binaries

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const lockPoll = 50 * time.Millisecond

// A transaction is one change to a store. It holds a lock and a staging folder. The lock
// covers a whole minor version, because the patch may be chosen only after it is taken.
type transaction struct {
	store Store
	lock  *flock.Flock
	guard *process.Guard
}

func (s Store) lockFor(key string) *flock.Flock {
	return flock.New(filepath.Join(s.work, key+".lock"), flock.SetPermissions(0o666))
}

// begin starts a transaction in the store, or in its fallback if the store cannot be written to.
func (s Store) begin(ctx context.Context, release Release, status Status) (*transaction, error) {
	tx, err := s.beginHere(ctx, release, status)
	if err == nil || s.fallback == "" || ctx.Err() != nil {
		return tx, err
	}
	fallback, fallbackErr := s.makeFallback()
	if fallbackErr == nil {
		tx, fallbackErr = fallback.beginHere(ctx, release, status)
	}
	if fallbackErr != nil {
		return nil, errors.Join(err, fallbackErr)
	}
	status.Say(fmt.Sprintf("keeping the binaries in %s, because your cache folder cannot be used:\n  %v\n  KCM_BIN_DIR chooses another folder.",
		s.fallback, errors.Unwrap(err)))
	return tx, nil
}

func (s Store) beginHere(ctx context.Context, release Release, status Status) (*transaction, error) {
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
		return nil, writeError(errors.Join(err, lock.Close()))
	}
	return &transaction{store: s, lock: lock, guard: guard}, nil
}

// sweep removes the staging folders of fetches that died. Those are the ones whose lock is
// free, or held by the caller. A folder that cannot be removed is left for the next sweep.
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
	shelves := t.store.ownShelves()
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

// remove renames each of a release's folders away before it is deleted, so that nobody finds half of one.
func (t *transaction) remove(release Release) error {
	for _, shelf := range append(t.store.ownShelves(), t.store.standIns()) {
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
