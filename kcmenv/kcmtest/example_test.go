package kcmtest_test

import (
	"fmt"

	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func Example() {
	// In a real test, t is its *testing.T or GinkgoT().
	asTest("TestShop", func(t kcmtest.T) {
		env := &kcmenv.Environment{}
		kcmtest.Start(t, env)

		ns := kcmtest.Namespace(t, env)
		fmt.Printf("working in %.9s...\n", ns)
	})
	// Output: working in testshop-...
}
