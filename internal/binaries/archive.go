package binaries

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"path"
)

// extract stages the named binaries from a .tar.gz. An entry's path is used only to
// recognise it, so an archive cannot decide where a file is written.
func (l limits) extract(archive io.Reader, job job, names []string) error {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return err
	}
	// Skipped entries cost time to inflate, so the whole is bounded too.
	entries := tar.NewReader(io.LimitReader(unzipped, int64(len(allNames())+1)*l.file))
	for {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			// gzip verifies its checksum only at the end of the stream.
			if err := copyAtMost(io.Discard, unzipped, l.file); !errors.Is(err, gzip.ErrHeader) {
				return err
			}
			return nil // Some versions of tar pad the stream with zeros.
		} else if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return err
		}
		if header.Size > l.file {
			return fmt.Errorf("%q: %w", header.Name, tooLargeError{l.file})
		}
		for _, name := range names {
			if header.Typeflag != tar.TypeReg || path.Base(header.Name) != fileName(name, job.release.Platform) {
				continue
			}
			if err := l.writeFile(job.path(name), entries); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
	}
}
