// Package unchanged is a suite on plain envtest that knows nothing of kcmenv. Only
// TestObjects passes without controllers. It compiles from controller-runtime v0.16 on.
package unchanged

import (
	"log"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

var c client.Client

func TestMain(m *testing.M) {
	env := &envtest.Environment{CRDDirectoryPaths: []string{"crds"}, ErrorIfCRDPathMissing: true}
	config, err := env.Start()
	if err == nil {
		c, err = client.New(config, client.Options{})
	}
	if err != nil {
		log.Fatal(err)
	}
	m.Run()
	if err := env.Stop(); err != nil {
		log.Fatal(err)
	}
}
