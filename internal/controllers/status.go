package controllers

import (
	"fmt"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/cure"
)

// A State is what a controller is doing.
type State int

// The states. Working is also assumed for the controllers of an existing cluster.
const (
	Working State = iota
	Off
	Starting
	Paused
	Stalled
	Dead
	// Unknown is for a controller that another process runs, if that process does not answer.
	Unknown
)

// A Status tells whether a controller is at work, and if not, why.
type Status struct {
	Controller string
	State      State
	// Cause is set for a controller that is Stalled, Dead or Unknown.
	Cause error
}

// Works reports whether the controller acts now.
func (s Status) Works() bool { return s.State == Working }

// Runs reports whether the controller acts now, or will do so by itself.
func (s Status) Runs() bool { return s.Works() || s.State == Starting }

// String returns a phrase to follow the controller's name.
func (s Status) String() string {
	cause, _, _ := strings.Cut(fmt.Sprint(s.Cause), "\n")
	cause = strings.TrimSuffix(cause, ":")
	switch s.State {
	case Off:
		return fmt.Sprintf("is off; add +%s to KCM_CONTROLLERS", Aliases(s.Controller)[0])
	case Starting:
		return "is restarting, as it does after a new CRD or an outage of the API server"
	case Paused:
		return "is paused; " + cure.ResumeGC
	case Stalled:
		return "is stalled: " + cause
	case Dead:
		return "is dead: " + cause
	case Unknown:
		return "cannot be asked about: " + cause
	default:
		return "is at work"
	}
}
