//go:build !windows

package process

import "errors"

// A job exists only on Windows.
type job struct{}

func newJob() (*job, error) { return nil, errors.New("this system has no process groups") }

func (*job) add(int) error { return errors.ErrUnsupported }

func (*job) close() error { return nil }
