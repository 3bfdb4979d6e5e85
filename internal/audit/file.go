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
}

func createFile(path string) (*file, error) {
	open, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	return &file{path: path, open: open, reader: bufio.NewReader(open)}, err
}

// read calls each with every new line, which it must not keep.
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
		each(f.partial)
		f.partial = f.partial[:0]
	}
}
