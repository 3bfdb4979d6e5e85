package process

import "maps"

// noteRunning notes the id of the program that writes to a log, until ended is called.
func (g *Guard) noteRunning(log *Log, pid int) (ended func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pids[pid] = log.name
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.pids, pid)
	}
}

// Running returns the names of the programs that run now, by their process ids.
func (g *Guard) Running() map[int]string {
	g.mu.Lock()
	defer g.mu.Unlock()
	return maps.Clone(g.pids)
}

// A Wakefulness is what some Go programs were doing at one instant.
type Wakefulness int

const (
	// Unknown means that the system does not tell.
	Unknown Wakefulness = iota
	// Awake means that one of them was running, waiting for a core or a disk, or suspended.
	Awake
	// Asleep means that all their threads were waiting for input or for a timer.
	Asleep
)
