package plane

import (
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/flags"
)

// A signer makes envtest's API server trust the CA that the csrsigning controller signs with.
type signer struct {
	*authority
	// Authn is the API server's own. The signer takes its place from interpose until Start.
	envtest.Authn
	server    *envtest.APIServer
	theirFile string
}

func newSigner(server *envtest.APIServer, dir string) (*signer, error) {
	ca, err := newAuthority(dir)
	if err != nil {
		return nil, err
	}
	return &signer{authority: ca, server: server}, nil
}

// interpose points --client-ca-file at the bundle, and makes the signer the server's Authn. It runs
// before each launch, when the real Authn has named its CA's file but not yet written it. So the
// bundle is written later, by Start.
func (s *signer) interpose(launch) {
	if file := (flags.Given{Configured: s.server.Configure()}).Value(clientCAFlag); file != s.bundleFile {
		s.theirFile = file
	}
	s.server.Configure().Set(clientCAFlag, s.bundleFile)
	s.Authn, s.server.Authn = s.server.Authn, s
}

// Start implements envtest.Authn.
func (s *signer) Start() error {
	s.server.Authn = s.Authn
	if err := s.Authn.Start(); err != nil {
		return err
	}
	return s.writeBundle(s.theirFile)
}
