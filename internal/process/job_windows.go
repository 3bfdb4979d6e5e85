package process

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/windows"
)

// A job is a job object. Windows kills the processes in it, and those that they have started,
// when its handle is closed. That happens however this process ends.
type job struct{ handle windows.Handle }

func newJob() (*job, error) {
	handle, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, fmt.Errorf("create a job object: %w", err)
	}
	j := &job{handle: handle}
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	// The address is passed as a number, so the value must not move.
	var pinner runtime.Pinner
	pinner.Pin(&limits)
	defer pinner.Unpin()
	_, err = windows.SetInformationJobObject(handle, windows.JobObjectExtendedLimitInformation, uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	if err != nil {
		_ = j.close()
		return nil, fmt.Errorf("set up a job object: %w", err)
	}
	return j, nil
}

func (j *job) add(pid int) error {
	process, err := windows.OpenProcess(windows.PROCESS_SET_QUOTA|windows.PROCESS_TERMINATE|windows.SYNCHRONIZE, false, uint32(pid))
	if err == windows.ERROR_INVALID_PARAMETER { //nolint:errorlint // It is not wrapped.
		return nil // The process has gone.
	}
	if err != nil {
		return fmt.Errorf("open process %d: %w", pid, err)
	}
	defer windows.CloseHandle(process) //nolint:errcheck // Nothing is lost.
	err = windows.AssignProcessToJobObject(j.handle, process)
	if state, _ := windows.WaitForSingleObject(process, 0); err == nil || state == windows.WAIT_OBJECT_0 {
		return nil // A process that has exited cannot be added, and need not be.
	}
	return fmt.Errorf("add process %d to a job object: %w", pid, err)
}

func (j *job) close() error { return windows.CloseHandle(j.handle) }
