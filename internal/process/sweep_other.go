//go:build !windows

package process

// sweepBeside has nothing to do where a clean-up process removes the folder.
func sweepBeside(_, _ string) {}
