package plane

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	certutil "k8s.io/client-go/util/cert"
)

func (p *Plane) servingCertificate() string {
	return filepath.Join(p.server().CertDir, "apiserver.crt")
}

// trustExistingCertificate handles a CertDir that an earlier run filled, by trusting the serving
// certificate itself. envtest keeps that certificate but not its CA, and would panic without one.
func (p *Plane) trustExistingCertificate() error {
	certificate, err := os.ReadFile(p.servingCertificate())
	if errors.Is(err, os.ErrNotExist) {
		return os.MkdirAll(p.server().CertDir, 0o700)
	}
	if len(p.server().CA) == 0 {
		p.server().CA = certificate
	}
	if err == nil && len(p.server().CA) == 0 {
		return fmt.Errorf("apiserver.crt in CertDir %s is empty; remove it", p.server().CertDir)
	}
	return err
}

// checkExistingCertificate returns an error if CertDir has a serving certificate that an earlier
// run made for another address.
func (p *Plane) checkExistingCertificate() error {
	certificates, _ := certutil.CertsFromFile(p.servingCertificate()) // There is usually none.
	if len(certificates) == 0 || p.server().Address == "" || p.serverFlags().Decided("tls-cert-file") {
		return nil
	}
	if err := certificates[0].VerifyHostname(p.server().Address); err != nil {
		return fmt.Errorf("apiserver.crt in CertDir %s does not fit the address: %w; remove it, or use another CertDir", p.server().CertDir, err)
	}
	return nil
}
