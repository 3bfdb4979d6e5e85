package kcmenv_test

import (
	"path/filepath"
	"slices"
	"testing"
	"time"

	names "github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// Where there is no binary to ask, as for a guest, a name that kcmenv does not know is called wrong.
func TestEveryControllerOfTheBinaryIsKnown(t *testing.T) {
	t.Parallel()
	catalog, err := kcm.ReadCatalog(t.Context(), filepath.Join(kit.Assets(), kit.Manager), time.Minute)
	kit.Must(t, err)
	for _, name := range catalog.Names() {
		if !slices.Contains(names.KnownCatalog().Names(), name) {
			t.Errorf("Kubernetes %s has %s, which package controllers does not list", kit.RealVersion(t), name)
		}
	}
}
