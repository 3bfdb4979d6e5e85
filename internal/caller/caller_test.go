package caller

import (
	"context"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/util/wait"
)

func TestIdentify(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	wait.UntilWithContext(ctx, func(context.Context) {
		if _, isTest := Identify(); isTest {
			t.Error("a worker counts as a test")
		}
		stop()
	}, 0)

	var seen []Test
	twice := func(ctx context.Context) (bool, error) {
		test, _ := Identify()
		seen = append(seen, test)
		return len(seen)%2 == 0, ctx.Err()
	}
	_ = wait.PollUntilContextCancel(t.Context(), 1, true, twice)
	_ = wait.PollUntilContextCancel(t.Context(), 1, true, twice)
	t.Run("subtest", func(t *testing.T) { _, _ = twice(t.Context()) })
	first, second, subtest := seen[0], seen[2], seen[4]
	if first != seen[1] || first.Wait == second.Wait || first.Goroutine != second.Goroutine || subtest.Wait != "" || subtest.Goroutine == first.Goroutine {
		t.Errorf("two polls and a subtest are %q", seen)
	}
}

func TestHooksRunOnlyForTheirOwnTest(t *testing.T) {
	var hooks Hooks
	var ran []Stage
	t.Run("test", func(t *testing.T) {
		hooks.Add(func(stage Stage) { ran = append(ran, stage) })
		remove := hooks.Add(func(Stage) { t.Error("a removed hook has run") })
		remove()
		done := make(chan struct{})
		go func() {
			defer close(done)
			hooks.Run()
		}()
		<-done
		hooks.Run()
		t.Run("subtest", func(t *testing.T) { t.Cleanup(hooks.Run) })
		t.Cleanup(hooks.Run)
		defer func() { _ = recover() }()
		defer hooks.Run()
		panic("failed")
	})
	hooks.Run()
	if want := []Stage{Running, Running, Panicking, Ending}; !slices.Equal(ran, want) {
		t.Errorf("ran at %v, want %v", ran, want)
	}
}
