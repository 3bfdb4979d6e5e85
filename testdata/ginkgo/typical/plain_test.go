//go:build plain

package typical_test

import "sigs.k8s.io/controller-runtime/pkg/envtest"

var testEnv = &envtest.Environment{CRDs: crds}
