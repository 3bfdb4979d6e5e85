package plane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"os"
	"path/filepath"

	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
)

const clientCAFlag = "client-ca-file"

// An authority is kcmenv's own CA for client certificates. The CA of whatever launches
// the API server cannot be used, because its key is never written out. So the API server
// is made to trust both.
type authority struct {
	cert              *x509.Certificate
	key               *ecdsa.PrivateKey
	certFile, keyFile string
	// bundleFile is for the API server's --client-ca-file.
	bundleFile string
}

func newAuthority(dir string) (*authority, error) {
	a := &authority{certFile: filepath.Join(dir, "signer.crt"), keyFile: filepath.Join(dir, "signer.key"), bundleFile: filepath.Join(dir, "client-cas.crt")}
	var err error
	if a.key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	if a.cert, err = certutil.NewSelfSignedCACert(certutil.Config{CommonName: "kcmenv-signer"}, a.key); err != nil {
		return nil, err
	}
	encodedKey, err := keyutil.MarshalPrivateKeyToPEM(a.key)
	return a, errors.Join(err, writeCertificates(a.certFile, a.cert), os.WriteFile(a.keyFile, encodedKey, 0o600))
}

// writeBundle writes bundleFile, with this CA and those in theirFile, which may be "".
func (a *authority) writeBundle(theirFile string) (err error) {
	var theirs []*x509.Certificate
	if theirFile != "" {
		theirs, err = certutil.CertsFromFile(theirFile)
	}
	return errors.Join(err, writeCertificates(a.bundleFile, append(theirs, a.cert)...))
}

// issue returns a user's certificate and key, in PEM.
func (a *authority) issue(name string, groups []string) (cert, key []byte, _ error) {
	private, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	signed, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: name, Organization: groups}, NotBefore: a.cert.NotBefore, NotAfter: a.cert.NotAfter,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, a.cert, private.Public(), a.key)
	if err != nil {
		return nil, nil, err
	}
	cert, certErr := certutil.EncodeCertificates(&x509.Certificate{Raw: signed})
	key, keyErr := keyutil.MarshalPrivateKeyToPEM(private)
	return cert, key, errors.Join(certErr, keyErr)
}

func writeCertificates(path string, certs ...*x509.Certificate) error {
	encoded, err := certutil.EncodeCertificates(certs...)
	return errors.Join(err, os.WriteFile(path, encoded, 0o600))
}
