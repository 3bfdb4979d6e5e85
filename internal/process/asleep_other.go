//go:build !linux

package process

// Observe tells whether Go programs are all asleep at once. Only Linux shows that.
func Observe([]int) Wakefulness { return Unknown }
