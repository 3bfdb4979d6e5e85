//go:build !plain

package typical_test

import (
	. "github.com/onsi/ginkgo/v2"

	envtest "github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

var testEnv = &envtest.Environment{CRDs: crds}

var _ = BeforeEach(func() { kcmtest.ReportOnFailure(GinkgoT(), testEnv) })
