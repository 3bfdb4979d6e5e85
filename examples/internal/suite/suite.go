// Package suite holds the few helpers that the examples' tests share.
package suite

import (
	"context"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
)

// Must fails the test at once on an error.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually polls until holds returns true, and fails the test if that takes more than a minute.
func Eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	if wait.PollUntilContextTimeout(t.Context(), 20*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) { return holds(), nil }) != nil {
		t.Fatalf("timed out waiting until %s", what)
	}
}

// Scheme returns a scheme with the built-in kinds and those that add registers.
func Scheme(t *testing.T, add func(*runtime.Scheme)) *runtime.Scheme {
	scheme := runtime.NewScheme()
	Must(t, clientgoscheme.AddToScheme(scheme))
	add(scheme)
	return scheme
}
