package kcmenv_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// churn adds a CRD and removes the one before every 100 ms, until the test ends.
func churn(t testing.TB, config *rest.Config) {
	c, done := kit.NewClient(t, config), make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for i := 0; kube.Sleep(t.Context(), 100*time.Millisecond); i++ {
			err := errors.Join(c.Create(t.Context(), kit.CRD(fmt.Sprint("Passing", i))), client.IgnoreNotFound(c.Delete(t.Context(), kit.CRD(fmt.Sprint("Passing", i-1)))))
			if err != nil && t.Context().Err() == nil {
				t.Error(err)
			}
		}
	}()
}
