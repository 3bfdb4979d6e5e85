package attach

import (
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// TreatedAsForeign is the warning for a cluster whose host cannot be attached to.
const TreatedAsForeign = "the cluster is treated as one that kcmenv did not start"

// Find connects to the host of the cluster that config points to, and returns nil if the
// cluster has no host, with an error if it may have one that does not answer. client must
// authenticate as config's user. Errors that the host reports later go to logger. The caller must
// have the Guest leave.
//
// A host with the same port is only a candidate. To be accepted, it must report the same
// UID for the default namespace as client sees, and the server at config's address must
// present the certificate that the host expects and accept the host's credentials.
func Find(ctx context.Context, config *rest.Config, client *kube.Client, logger *logging.Logger) (_ *Guest, silent error) {
	for _, path := range process.FindSockets(Port(config)) {
		g := newGuest(path, logger)
		err := g.prove(ctx, config, client)
		if err == nil {
			err = g.openSession()
		}
		if err == nil {
			return g, nil
		}
		g.disconnect()
		if errors.Is(err, errSilent) {
			silent = err
		} else if errors.Is(err, errOtherRelease) || errors.Is(err, errStarting) {
			logger.Warn(err, TreatedAsForeign)
		}
	}
	return nil, silent
}

var (
	errOtherCluster = errors.New("the host has another cluster")
	errStarting     = errors.New("the kcmenv that runs it has not finished starting the controllers")
	errOtherRelease = errors.New("another release of kcmenv runs it; use the same release for the command and the library")
)

func (g *Guest) prove(ctx context.Context, config *rest.Config, client *kube.Client) (err error) {
	err = kube.Poll(ctx, func() (bool, error) {
		description, err := call(ctx, g, describe, nothing{})
		if err == nil {
			g.Description = description
		}
		return !g.Starting, err
	})
	if g.Starting {
		return errStarting
	} else if err != nil {
		return err
	} else if uid, err := ClusterUID(ctx, client); err != nil || uid != g.UID {
		return errors.Join(errOtherCluster, err)
	} else if g.Protocol != protocol {
		return errOtherRelease
	}
	if g.Own, err = clientcmd.RESTConfigFromKubeConfig(g.Kubeconfig); err != nil {
		return err
	}
	// The caller may reach the server under a name that is not in its certificate.
	if server, _, err := rest.DefaultServerUrlFor(g.Own); err == nil && g.Own.ServerName == "" {
		g.Own.ServerName = server.Hostname()
	}
	g.Own.Host = config.Host
	own, err := kube.NewClient(g.Own)
	if err != nil {
		return err
	}
	defer own.Close()
	_, err = ClusterUID(ctx, own)
	return err
}

// ClusterUID returns the UID of the default namespace, which identifies a cluster.
func ClusterUID(ctx context.Context, client *kube.Client) (types.UID, error) {
	namespace, exists, err := client.Get(ctx, kube.NamespaceKind(), "", metav1.NamespaceDefault, "")
	if err == nil && !exists {
		err = fmt.Errorf("there is no namespace %q", metav1.NamespaceDefault)
	}
	return namespace.UID, err
}
