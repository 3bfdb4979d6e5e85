package audit

import (
	"bufio"
	"errors"
	"io"
	"os"
)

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

// read calls each for every new line. each must not retain the line.
func (f *file) read(each func(line []byte)) error {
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
	_ = f.open.Close()
	f.open = next
	f.reader.Reset(next)
	return f.drain(each)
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
	}
}
