package plane

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	// flushPatience is how long a stopping API server may take to write out buffered audit events,
	// if the launcher's flags make it buffer them.
	flushPatience = 5 * time.Second
	// answerPatience is how long one request to a starting API server may take. It is long, because
	// the server accepts connections well before it answers them.
	answerPatience = 5 * time.Second
)

// A Launched is an API server that kcmenv runs with the command line that a launcher gave.
type Launched struct {
	given                     flags.Given
	nodes, leavesEstablishing bool
	ca                        *authority

	stop context.CancelFunc
	// death is set before ended is closed.
	ended chan struct{}
	death error
}

// Launch starts the API server with the launcher's flags and kcmenv's, and returns at once.
func Launch(o Options, args []string) (l *Launched, err error) {
	l = &Launched{given: flags.FromCommandLine(args), nodes: o.Config.HasNodes(), ended: make(chan struct{})}
	if l.ca, err = newAuthority(o.Guard.Dir()); err != nil {
		return nil, err
	}
	if err := l.ca.writeBundle(l.given.Value(clientCAFlag)); err != nil {
		return nil, fmt.Errorf("read the launcher's --%s: %w", clientCAFlag, err)
	}
	log, err := o.Guard.Log(binaries.APIServer)
	if err != nil {
		return nil, err
	}
	added := map[string]string{clientCAFlag: l.ca.bundleFile}
	maps.Copy(added, advertising(l.given, net.IPv4zero.String()))
	leaving := flags.LeaveEstablishing(l.given, o.Version.Minor)
	l.leavesEstablishing = len(leaving) > 0
	maps.Copy(added, leaving)
	// As in Plane.Stop, the server is normally killed outright, so that open watches cannot delay
	// it. It gets time to stop only if it has audit events to write out.
	var patience time.Duration
	if flags.BuffersAudit(l.given) {
		patience = flushPatience
		maps.Copy(added, flags.EndWatches(l.given))
	}
	maps.Copy(added, o.Audit.flags)
	running, err := o.Guard.Start(process.Command{
		Path: o.Paths[binaries.APIServer], Args: flags.Append(args, added), Log: log, Out: os.Stdout, Err: os.Stderr,
	})
	if err != nil {
		return nil, err
	}
	lifetime, stop := context.WithCancel(context.Background())
	l.stop = stop
	go func() {
		defer close(l.ended)
		l.death = running.WaitOrTerminate(lifetime, patience)
	}()
	return l, nil
}

// Port returns the port that the server listens on.
func (l *Launched) Port() string { return cmp.Or(l.given.Value("secure-port"), "6443") }

// Ended returns a channel that is closed once the process has ended.
func (l *Launched) Ended() <-chan struct{} { return l.ended }

// Stop ends the process. It returns an error if the process had died by itself.
func (l *Launched) Stop() error {
	l.stop()
	<-l.ended
	return l.death
}

// AwaitServing returns once the server answers, which is well before the launcher finds it healthy.
func (l *Launched) AwaitServing(ctx context.Context) (Server, error) {
	s := Server{LeavesEstablishing: l.leavesEstablishing, Facts: func() flags.ServerFacts { return factsOf(l.given, l.ca) }}
	var failure error
	err := kube.Poll(ctx, func() (bool, error) {
		failure = l.connect(ctx, &s)
		return failure == nil, nil
	})
	if err != nil {
		return s, fmt.Errorf("reach the launcher's API server: %w", cmp.Or(failure, err))
	}
	return s, nil
}

// connect fills in the users of s, and checks that the server answers. It reads the serving
// certificate on each call, because a server that was given none writes its own as it starts.
func (l *Launched) connect(ctx context.Context, s *Server) error {
	base, err := l.anonymousConfig()
	if err != nil {
		return err
	}
	err = s.addUsers(l.given.Values("authorization-mode"), l.nodes, func(name string, groups ...string) (_ *rest.Config, err error) {
		config := rest.CopyConfig(base)
		config.CertData, config.KeyData, err = l.ca.issue(name, groups)
		return config, err
	})
	if err != nil {
		return err
	}
	client, err := kube.NewClient(s.Own)
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	_, err = client.Version(ctx)
	return err
}

// anonymousConfig returns a config with no credentials. It trusts the serving certificate itself,
// because launchers do not write out that certificate's CA.
func (l *Launched) anonymousConfig() (*rest.Config, error) {
	path := cmp.Or(l.given.Value("tls-cert-file"), filepath.Join(cmp.Or(l.given.Value("cert-dir"), "/var/run/kubernetes"), "apiserver.crt"))
	certificates, err := certutil.CertsFromFile(path)
	if err != nil {
		return nil, err
	}
	address := loopback
	if bind := net.ParseIP(l.given.Value("bind-address")); bind != nil && !bind.IsUnspecified() {
		address = bind.String()
	}
	config := &rest.Config{Host: "https://" + net.JoinHostPort(address, l.Port())}
	switch serving := certificates[0]; {
	case serving.VerifyHostname(address) == nil:
	case len(serving.DNSNames) > 0:
		config.ServerName = strings.Replace(serving.DNSNames[0], "*", "kcmenv", 1)
	case len(serving.IPAddresses) > 0:
		config.ServerName = serving.IPAddresses[0].String()
	}
	config.CAData, err = certutil.EncodeCertificates(certificates...)
	return config, err
}
