package caller

import (
	"context"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/util/wait"
)

func TestAWorkerIsTheOperatorsAndAPollIsNot(t *testing.T) {
	var inWorker, inPoll bool
	ctx, stop := context.WithCancel(t.Context())
	wait.UntilWithContext(ctx, func(context.Context) {
		inWorker = IsOperator()
		stop()
	}, 0)
	err := wait.PollUntilContextCancel(t.Context(), 1, true, func(context.Context) (bool, error) {
		inPoll = IsOperator()
		return true, nil
	})
	if err != nil || !inWorker || inPoll {
		t.Errorf("a worker: %t, a poll: %t, %v", inWorker, inPoll, err)
	}
}

func TestHooksRunOnlyForTheirOwnTest(t *testing.T) {
	var hooks Hooks
	var ran []string
	add := func(name string) func() {
		return hooks.Add(func(panicking bool) {
			ran = append(ran, name+map[bool]string{true: " in a panic"}[panicking])
		})
	}
	add("first")
	remove := add("second")
	t.Run("another goroutine", func(*testing.T) { hooks.Run() })
	hooks.Run()
	remove()
	func() {
		defer func() { _ = recover() }()
		defer hooks.Run()
		panic("failed")
	}()
	if want := []string{"second", "first", "first in a panic"}; !slices.Equal(ran, want) {
		t.Errorf("ran %q, want %q", ran, want)
	}
}
