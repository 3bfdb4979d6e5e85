// Package suite holds the few helpers that the examples' tests share.
package suite

import (
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
)

// Must fails the test at once on an error.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Scheme returns a scheme with the built-in kinds and those that add registers.
func Scheme(t *testing.T, add func(*runtime.Scheme)) *runtime.Scheme {
	scheme := runtime.NewScheme()
	Must(t, clientgoscheme.AddToScheme(scheme))
	add(scheme)
	return scheme
}
