package explain

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// recoveryTime is how long a wait doubts a failure that can be put right. The test may just have
// done so, and the status then shows the old failure until its controller has caught up.
const recoveryTime = 2 * time.Second

// WaitForReady waits until each of the objects has been ready, and otherwise says why one is not.
func (c Cluster) WaitForReady(ctx context.Context, scheme *runtime.Scheme, objects ...client.Object) error {
	began := time.Now()
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	targets, err := c.Name(ctx, scheme, objects...)
	if err != nil {
		return err
	}
	var failed []kube.Object
	err = kube.Poll(ctx, func() (bool, error) {
		var refusal error
		targets = slices.DeleteFunc(targets, func(target kube.Object) bool {
			_, v, err := c.assess(ctx, target)
			if kube.Refused(err) {
				refusal = fmt.Errorf("wait for %s: %w", target, err)
			} else if v.final && (!v.curable || time.Since(began) > recoveryTime) {
				failed = append(failed, target)
			}
			// Other errors are retried. If one lasts until the deadline, the
			// explanation reports it.
			return err == nil && v.lack == ""
		})
		return len(targets) == 0 || len(failed) > 0, refusal
	})
	if len(failed) > 0 {
		return c.notReady(ctx, failed, "has failed", nil)
	} else if err == nil || ctx.Err() == nil {
		return err
	}
	return c.notReady(ctx, targets, "is not ready after "+since(began), ctx.Err())
}

// assess reads an object and judges its readiness. Where its own fields are not enough, assess also
// reads its endpoints or its pods.
func (c Cluster) assess(ctx context.Context, o kube.Object) (subject, verdict, error) {
	content, err := c.Client.Whole(o).Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil {
		return subject{}, verdict{}, err
	}
	s := subjectOf(o.Kind, content)
	v := judge(s)
	switch {
	case v.onlyWith != "" && c.Status(v.onlyWith).State == controllers.Off:
		v = verdict{}
	case v.lack != "":
	case o.Kind.Is("services"):
		v, err = c.judgeEndpoints(ctx, decode[corev1.Service](s))
	case o.Kind.IsWorkload() && o.Kind.Group != "batch" && c.Nodes && c.allWork(workloadControllers(o.Kind)):
		v, err = c.judgePods(ctx, s)
	}
	return s, v, err
}

func (c Cluster) allWork(controllers []string) bool {
	return !slices.ContainsFunc(controllers, func(name string) bool { return !c.Status(name).Works() })
}

// judgePods checks the pods of a workload whose status says that it is ready. That status is out of
// date just after a test has deleted one of the pods or changed its state.
func (c Cluster) judgePods(ctx context.Context, s subject) (verdict, error) {
	pods, err := c.Client.OwnedPods(ctx, s.Object)
	ready := slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return !kubelet.Serving(&pod) })
	if _, wanted := rolloutOf(s); len(ready) < int(wanted) {
		return verdict{lack: fmt.Sprintf("%d of %d replicas are ready", len(ready), wanted)}, err
	}
	return verdict{}, err
}

// notReady returns an error that explains why the targets are not ready. After a time-out, it
// returns nil if they have become ready after all.
func (c Cluster) notReady(ctx context.Context, targets []kube.Object, predicate string, ended error) error {
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), explainTimeout)
	defer cancel()
	d := newDiagnosis(c)
	var reports []string
	for i, target := range targets {
		if len(reports) == maxExplained || len(reports) > 0 && grace.Err() != nil {
			reports = append(reports, fmt.Sprintf("and up to %d more objects", len(targets)-i))
			break
		}
		if lines := d.chain(grace, target); len(lines) > 0 {
			reports = append(reports, fmt.Sprintf("%s %s:\n%s  %s", headline(target), predicate, c.troubles(target), strings.Join(lines, "\n  ")))
		}
	}
	switch {
	case len(reports) > 0:
		return StuckError{report: strings.Join(reports, "\n"), ended: ended}
	case ended == nil:
		return errors.New(headline(targets[0]) + " " + predicate)
	default:
		return nil
	}
}

// Late returns the error for a wait that timed out before pods reached a state, with everything
// that holds them back. objects are those pods, or a workload that has no live pod.
func (c Cluster) Late(ctx context.Context, complaint string, began time.Time, objects []kube.Object) error {
	report := complaint + " after " + since(began)
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), explainTimeout)
	defer cancel()
	d := newDiagnosis(c)
	var lines []string
	switch {
	case !objects[0].IsPod():
		report += ", because it has no live pod that the state is for"
		lines = d.chain(grace, objects[0])
	case len(objects) == 1:
		lines = d.chain(grace, objects[0]) // It may be missing, or terminating.
	default:
		lines = d.linesWithClaims(grace, objects)
	}
	if len(lines) > 0 {
		report += ":\n  " + strings.Join(lines, "\n  ")
	}
	return StuckError{report: report, ended: ctx.Err()}
}

// chain returns the lines that explain why an object is not ready. They cover the object, then what
// it owns or selects, and then the claims of any pods among those.
func (d *diagnosis) chain(ctx context.Context, target kube.Object) []string {
	s, v, err := d.assess(ctx, target)
	switch {
	case apierrors.IsNotFound(err):
		return []string{target.String() + ": it does not exist; is whatever should create it running?"}
	case err != nil:
		return []string{fmt.Sprintf("%s: cannot be read: %v", target, printable.Error(err))}
	case v.lack == "":
		return nil
	case s.Terminating():
		return append([]string{target.String() + ": " + v.lack}, d.ExplainAll(ctx, []kube.Object{s.Object}, maxCauses)...)
	}
	first := printable.Line(target.String() + ": " + d.cause(ctx, s, v))
	return append([]string{first}, d.linesWithClaims(ctx, d.below(ctx, s))...)
}

func (d *diagnosis) linesWithClaims(ctx context.Context, objects []kube.Object) []string {
	for _, claim := range d.claimsOf(ctx, objects) {
		if !slices.ContainsFunc(objects, func(o kube.Object) bool { return o.UID == claim.UID }) {
			objects = append(objects, claim)
		}
	}
	lines := append(d.lines(ctx, objects), d.ExplainAll(ctx, kube.Filter(objects, kube.Object.Terminating), maxExplained)...)
	if len(lines) > maxCauses {
		return append(lines[:maxCauses], fmt.Sprintf("and %d more causes", len(lines)-maxCauses))
	}
	return lines
}

// below returns a pod's claims, the pods that a Service selects, or else what an object
// owns, nearest first.
func (d *diagnosis) below(ctx context.Context, s subject) []kube.Object {
	if s.IsPod() {
		return d.claimsOf(ctx, []kube.Object{s.Object})
	} else if s.Kind.Is("services") {
		return d.selectedPods(ctx, decode[corev1.Service](s))
	}
	api, err := d.Client.Discover(ctx)
	if err != nil {
		return nil
	}
	listing := listWithinPatience(ctx, d.Client, api.Kinds, s.Namespace)
	return kube.Filter(kube.Dependents(listing.Objects, sets.New(s.UID), kube.AnyOwner), func(o kube.Object) bool {
		return o.IsPod() || o.Kind.Is("services") || mayHaveReadiness(o)
	})
}

func (d *diagnosis) claimsOf(ctx context.Context, objects []kube.Object) (claims []kube.Object) {
	for _, o := range kube.Filter(objects, kube.Object.IsPod) {
		s, found := d.read(ctx, o)
		if !found || judge(s).lack == "" {
			continue
		}
		pod := decode[corev1.Pod](s)
		for _, volume := range pod.Spec.Volumes {
			if claim, found := d.all(ctx, kube.Core(kubelet.ClaimKind, true), pod.Namespace)[kubelet.ClaimOf(pod, volume)]; found {
				claims = append(claims, claim.Object)
			}
		}
	}
	return claims
}
