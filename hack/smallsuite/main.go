// Command smallsuite does what a small suite does, on "kcmenv" or on plain "envtest",
// with the CRDs of a folder. A benchmark measures it as a process.
package main

import (
	"context"
	"errors"
	"log"
	"os"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// testTime stands for the suite's tests, during which the servers finish their background work.
const testTime = 3 * time.Second

type environment interface {
	Start() (*rest.Config, error)
	Stop() error
}

func main() {
	library, paths := os.Args[1], os.Args[2:]
	crds := []*apiextensionsv1.CustomResourceDefinition{testkit.CRD("Widget")}
	var env environment = &envtest.Environment{CRDs: crds, CRDDirectoryPaths: paths}
	if library == "kcmenv" {
		env = &kcmenv.Environment{CRDs: crds, CRDDirectoryPaths: paths}
	}
	if err := errors.Join(run(env), env.Stop()); err != nil {
		log.Fatal(err)
	}
}

func run(env environment) error {
	config, err := env.Start()
	if err != nil {
		return err
	}
	c, err := client.New(config, client.Options{})
	if err != nil {
		return err
	}
	defer time.Sleep(testTime)
	return c.Create(context.Background(), testkit.Custom("Widget", "default", "first"))
}
