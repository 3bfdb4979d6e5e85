package process

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// The registry tells the clean-up process what to kill. It is a journal with a line "+ id" for
// each process group that starts, and "- id" for each that ends. Its readers keep it open, so
// it still works if somebody else removes the folder.
//
// The gate is an empty file. A process writes its line, and then goes on only if the gate exists.
// The clean-up process and AbortWrappers remove the gate, and only then read the journal. So a
// process that is just starting is either killed or never runs.
const (
	journalName = "groups"
	gateName    = "admitting"
)

// A registry is this process's handle on the journal.
type registry struct{ journal *os.File }

func newRegistry(dir string) (*registry, error) {
	if err := os.WriteFile(filepath.Join(dir, gateName), nil, 0o600); err != nil {
		return nil, err
	}
	journal, err := os.OpenFile(filepath.Join(dir, journalName), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	return &registry{journal: journal}, nil
}

// remove keeps the clean-up process from killing a later group with the same id.
func (r *registry) remove(id int) {
	_, _ = fmt.Fprintln(r.journal, "-", id) // It fails only after Close.
}

// running returns the groups that have started and not ended.
func (r *registry) running() map[int]bool {
	content, _ := io.ReadAll(io.NewSectionReader(r.journal, 0, math.MaxInt64)) // As in remove.
	ids := map[int]bool{}
	for line := range strings.Lines(string(content)) {
		sign, number, _ := strings.Cut(strings.TrimSpace(line), " ")
		if id, err := strconv.Atoi(number); err == nil && sign == "+" {
			ids[id] = true
		} else {
			delete(ids, id)
		}
	}
	return ids
}

func (r *registry) close() error {
	if err := r.journal.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}
