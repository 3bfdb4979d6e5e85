package kcm

import (
	"context"
	"sync"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/transport"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// createDelay is the age of the Established condition below which the API
	// server delays creates.
	createDelay = 2 * time.Second
	// parallelWrites keeps the API server from decoding many large CRDs at once.
	parallelWrites = 2
)

// A gate blocks until a CRD may be established, or until ctx ends.
type gate func(ctx context.Context, crd types.UID)

// An Establisher marks new CRDs as established, in the API server's place. The zero value leaves
// that to the API server.
//
// While a CRD's Established condition is less than two seconds old, the API server delays each
// create of that kind by two seconds, so that other API servers can catch up. A test cluster has no
// others. Backdating the condition afterwards would be too late for a quick client, and would make
// that client's own update of the CRD conflict.
//
// So flags.LeaveEstablishing tells the API server that it has a peer, which makes it wait five
// seconds before it establishes a CRD. The Establisher writes the same condition first, with an
// earlier time. If this process is paused, the API server establishes the CRD itself.
type Establisher struct {
	client  *kube.Client
	watch   *crdWatch
	stop    context.CancelFunc
	running sync.WaitGroup
	slots   chan struct{}

	mu   sync.Mutex
	gate gate
	// abandon cancels, for each CRD, the work that was begun for its last observed state.
	abandon map[types.UID]context.CancelFunc
}

// StartEstablisher starts an Establisher in the background, and returns at once.
func StartEstablisher(client *kube.Client) *Establisher {
	lifetime, stop := context.WithCancel(context.Background())
	e := &Establisher{client: client, watch: newCRDWatch(), stop: stop, slots: make(chan struct{}, parallelWrites), abandon: map[types.UID]context.CancelFunc{}}
	e.background(func() {
		e.watch.run(lifetime, client, func(crd *apiextensionsv1.CustomResourceDefinition, gone bool) {
			e.observe(lifetime, crd, gone)
		})
	})
	return e
}

func (e *Establisher) active() bool { return e.client != nil }

// Stop ends all work, and waits for it.
func (e *Establisher) Stop() {
	if e.active() {
		e.stop()
	}
	e.running.Wait()
}

// setGate makes each CRD that is observed from now on wait for gate before it is established.
func (e *Establisher) setGate(gate gate) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.gate = gate
}

func (e *Establisher) background(run func()) {
	e.running.Add(1)
	go func() {
		defer e.running.Done()
		run()
	}()
}

func (e *Establisher) observe(lifetime context.Context, crd *apiextensionsv1.CustomResourceDefinition, gone bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if abandon, working := e.abandon[crd.UID]; working {
		abandon()
		delete(e.abandon, crd.UID)
	}
	if gone || !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.NamesAccepted) || apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established) {
		return
	}
	wanted, abandon := context.WithCancel(lifetime)
	e.abandon[crd.UID] = abandon
	gate := e.gate
	e.background(func() {
		if gate != nil {
			gate(wanted, crd.UID)
		}
		select {
		case e.slots <- struct{}{}:
			defer func() { <-e.slots }()
			// The write uses lifetime and not wanted, because the API server would log a
			// cancelled write as an error.
			if wanted.Err() == nil {
				e.establish(lifetime, crd)
			}
		case <-wanted.Done():
		}
	})
}

// establish writes a CRD's Established condition. It acts as the API server's own user, so that
// webhooks and policies see the same request as they would without kcmenv.
func (e *Establisher) establish(ctx context.Context, crd *apiextensionsv1.CustomResourceDefinition) {
	verdict := apiextensionsv1.CustomResourceDefinitionCondition{
		Type: apiextensionsv1.Established, Status: apiextensionsv1.ConditionTrue, Reason: "InitialNamesAccepted", Message: "the initial names have been accepted",
	}
	if e.refusesCABundle(ctx, crd) {
		verdict.Status, verdict.Reason, verdict.Message = apiextensionsv1.ConditionFalse, "InvalidCABundle", "The conversion webhook CABundle is invalid"
	}
	if apihelpers.IsCRDConditionEquivalent(&verdict, apihelpers.FindCRDCondition(crd, apiextensionsv1.Established)) {
		return
	}
	apihelpers.SetCRDCondition(crd, verdict)
	apihelpers.FindCRDCondition(crd, apiextensionsv1.Established).LastTransitionTime = metav1.NewTime(time.Now().Add(-createDelay))
	ctx = kube.As(ctx, kube.Identity{UserName: kube.APIServerUser, Groups: []string{kube.AdminGroup}})
	// The error can be ignored. After a conflict, the watch delivers the newer CRD. After any other
	// failure, the API server establishes the CRD itself.
	_, _ = e.client.Extensions.ApiextensionsV1().CustomResourceDefinitions().UpdateStatus(ctx, crd, metav1.UpdateOptions{FieldManager: "kube-apiserver"})
}

// refusesCABundle reports whether the API server would refuse to establish the CRD because its
// conversion webhook's CA bundle is invalid. It does so from Kubernetes 1.31 on.
func (e *Establisher) refusesCABundle(ctx context.Context, crd *apiextensionsv1.CustomResourceDefinition) bool {
	if kube.ConversionWebhook(crd) == "" {
		return false
	}
	if _, err := transport.TLSConfigFor(&transport.Config{TLS: transport.TLSConfig{CAData: crd.Spec.Conversion.Webhook.ClientConfig.CABundle}}); err == nil {
		return false
	}
	info, err := e.client.Version(ctx)
	if err != nil {
		return true
	}
	server, err := version.ParseGeneric(info.GitVersion)
	return err != nil || server.AtLeast(version.MajorMinor(1, 31))
}
