package audit

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// keptBuffer is the most memory that stays in use after a long line.
const keptBuffer = 1 << 20

// A file reads the lines of a log as they are written, across rotations.
type file struct {
	path   string
	open   *os.File
	reader *bufio.Reader
	// partial is a line whose end has not been written yet.
	partial []byte
	// skipping is set while the rest of a line is to be left out.
	skipping bool
}

func createFile(path string) (*file, error) {
	open, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	return &file{path: path, open: open, reader: bufio.NewReader(open)}, err
}

// skip discards what the file holds so far. It seeks to the last byte and sets skipping, so
// that reading resumes at the start of a line even if the last line is unfinished.
func (f *file) skip() error {
	info, err := f.open.Stat()
	if err != nil || info.Size() == 0 {
		return err
	}
	f.skipping = true
	_, err = f.open.Seek(info.Size()-1, io.SeekStart)
	return err
}

// read calls each for every new line. each must not retain the line. If whole files have been
// written and rotated away since the last call, read calls overtaken where their lines belong.
func (f *file) read(each func(line []byte), overtaken func()) error {
	// Rotation is checked first, so that the old file is read to its true end.
	current, statErr := os.Stat(f.path)
	open, err := f.open.Stat()
	if err == nil {
		err = f.drain(each)
	}
	// The file is missing for a moment while it rotates.
	if err != nil || statErr != nil || os.SameFile(current, open) {
		return err
	}
	next, err := os.Open(f.path)
	if err != nil {
		return err
	}
	if !f.isNewestBackup(open) {
		overtaken()
	}
	_ = f.open.Close()
	f.open = next
	f.reader.Reset(next)
	return f.drain(each)
}

// isNewestBackup reports whether a file is the last that was rotated away. The API server renames
// NAME.EXT to NAME-TIME.EXT, and always keeps the newest of those.
func (f *file) isNewestBackup(info os.FileInfo) bool {
	dir, name := filepath.Split(f.path)
	prefix := strings.TrimSuffix(name, filepath.Ext(name)) + "-"
	entries, _ := os.ReadDir(dir) // Without them, nothing shows that it is.
	for _, entry := range slices.Backward(entries) {
		if strings.HasPrefix(entry.Name(), prefix) && filepath.Ext(entry.Name()) == filepath.Ext(name) {
			newest, err := os.Stat(filepath.Join(dir, entry.Name()))
			return err == nil && os.SameFile(newest, info)
		}
	}
	return false
}

func (f *file) drain(each func(line []byte)) error {
	for {
		chunk, err := f.reader.ReadSlice('\n')
		f.partial = append(f.partial, chunk...)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, bufio.ErrBufferFull):
			continue
		case err != nil:
			return err
		}
		if !f.skipping {
			each(f.partial)
		}
		f.partial, f.skipping = f.partial[:0], false
		if cap(f.partial) > keptBuffer {
			f.partial = nil
		}
	}
}
