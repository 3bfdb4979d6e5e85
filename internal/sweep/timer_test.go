package sweep

import (
	"testing"
	"time"
)

func TestControllerTimer(t *testing.T) {
	var timer controllerTimer
	at := func(milliseconds int) time.Time { return time.UnixMilli(int64(milliseconds)) }
	check := func(namespace string, now int, want bool) {
		t.Helper()
		if got := timer.busy(namespace, at(now), false); got != want {
			t.Errorf("%s at %d ms: got %t", namespace, now, got)
		}
	}
	timer.saw("shop", at(0))
	check("shop", 100, false)
	// A successor's deletion falls under the first one's timer.
	timer.saw("shop", at(3000))
	check("shop", 4900, true)
	check("other", 4900, false)
	// This close to the timer's end, the event may set a new one.
	timer.saw("shop", at(4950))
	check("shop", 5500, true)
	check("shop", 8000, false)
	check("shop", 9950, true)
}
