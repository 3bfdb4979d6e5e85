package plane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"os"
	"path/filepath"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/flags"
)

const clientCAFlag = "client-ca-file"

// A signer is the CA that csrsigning signs with. envtest's own CA cannot serve,
// because its key is never written out, so the API server is made to trust both.
type signer struct {
	// Authn is the API server's own, for which the signer stands in until it has started.
	envtest.Authn
	server *envtest.APIServer

	cert              *x509.Certificate
	certFile, keyFile string
	// bundleFile holds our CA and those of theirFile.
	bundleFile, theirFile string
}

func newSigner(server *envtest.APIServer, dir string) (*signer, error) {
	s := &signer{server: server, certFile: filepath.Join(dir, "signer.crt"), keyFile: filepath.Join(dir, "signer.key"), bundleFile: filepath.Join(dir, "client-cas.crt")}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	if s.cert, err = certutil.NewSelfSignedCACert(certutil.Config{CommonName: "kcmenv-signer"}, key); err != nil {
		return nil, err
	}
	encodedKey, err := keyutil.MarshalPrivateKeyToPEM(key)
	return s, errors.Join(err, writeCertificates(s.certFile, s.cert), os.WriteFile(s.keyFile, encodedKey, 0o600))
}

// interpose runs before each launch, when the Authn has named its CA's file but not written it yet.
func (s *signer) interpose() {
	if file := (flags.Given{Configured: s.server.Configure()}).Value(clientCAFlag); file != s.bundleFile {
		s.theirFile = file
	}
	s.server.Configure().Set(clientCAFlag, s.bundleFile)
	s.Authn, s.server.Authn = s.server.Authn, s
}

// Start implements envtest.Authn.
func (s *signer) Start() error {
	s.server.Authn = s.Authn
	var theirs []*x509.Certificate
	err := s.Authn.Start()
	if err == nil && s.theirFile != "" {
		theirs, err = certutil.CertsFromFile(s.theirFile)
	}
	return errors.Join(err, writeCertificates(s.bundleFile, append(theirs, s.cert)...))
}

func writeCertificates(path string, certs ...*x509.Certificate) error {
	encoded, err := certutil.EncodeCertificates(certs...)
	return errors.Join(err, os.WriteFile(path, encoded, 0o600))
}
