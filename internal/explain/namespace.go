package explain

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// explainNamespace explains a terminating namespace. It lists the contents itself, because the
// namespace's conditions can say that all is removed while a pod remains.
func (e *explainer) explainNamespace(ctx context.Context, o kube.Object) {
	namespace, err := e.Client.CoreV1().Namespaces().Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil {
		return
	}
	for _, finalizer := range namespace.Spec.Finalizers {
		if finalizer != corev1.FinalizerKubernetes {
			e.explainForeignFinalizer(o, fmt.Sprintf("finalizer %q remains in its spec", finalizer))
		}
	}
	if !slices.Contains(namespace.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return
	}
	before := len(e.lines)
	if status := e.Status(controllers.Namespace); !status.Works() {
		e.say(o, "the namespace controller "+status.String())
	}
	e.unavailable(ctx)
	e.unlistable(ctx, o.Name)

	contents := e.list(ctx, o.Name).Objects
	behindPods := e.PodsFirst() && slices.ContainsFunc(contents, kube.Object.IsPod)
	for _, content := range ownersFirst(kube.Filter(contents, kube.Object.Terminating)) {
		e.explain(ctx, content)
	}
	asked := map[kube.Kind]bool{}
	for _, content := range contents {
		if content.Terminating() || len(content.Finalizers) == 0 && asked[content.Kind] || !e.visit(content) {
			continue
		}
		// Make only one dry run for each kind, so that a full namespace does not use up the time.
		if !asked[content.Kind] {
			asked[content.Kind] = true
			e.refusesDelete(ctx, e.Manager, content)
		}
		if behindPods && !content.IsPod() {
			e.explainBehindPods(ctx, content)
		}
	}
	const waits = "waits for the namespace controller, which starts after 5s and looks again every 8s or more"
	switch {
	case len(e.lines) > before, e.refusesFinalize(ctx, o, namespace):
	case e.Foreign:
		e.say(o, waits)
	case e.Fast:
		e.say(o, "waits for writes that began before its deletion; is an admission webhook slow?")
	default:
		e.say(o, waits+"; "+cure.FastNamespaces)
	}
}

// explainBehindPods explains an object that the namespace controller deletes only after the pods.
// It names the finalizers that will hold the object then.
func (e *explainer) explainBehindPods(ctx context.Context, o kube.Object) {
	for _, finalizer := range o.Finalizers {
		if finalizer == claimProtection {
			e.claimInUse(ctx, o)
		} else {
			e.say(o, fmt.Sprintf("finalizer %q remains, and it is deleted only after the pods", finalizer))
		}
	}
}

// unavailable adds the APIServices that are down to the explanation. A single one blocks the
// deletion of every namespace.
func (e *explainer) unavailable(ctx context.Context) {
	services := e.Client.Dynamic.Resource(schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"})
	for _, groupVersion := range e.api.Unavailable {
		name, reason := groupVersion.Version+"."+groupVersion.Group, ""
		if service, err := services.Get(ctx, name, metav1.GetOptions{}); err == nil {
			conditions, _, _ := unstructured.NestedSlice(service.Object, "status", "conditions")
			for _, condition := range conditions {
				if fields, ok := condition.(map[string]any); ok && fields["status"] != "True" {
					reason = fmt.Sprintf(" (%v)", fields["message"])
				}
			}
		}
		e.add(fmt.Sprintf("APIService %s: unavailable%s, so its objects cannot be listed; serve it or delete it", name, reason))
	}
}

// unlistable reports whether any kind cannot be listed. If so, it adds that to the explanation.
func (e *explainer) unlistable(ctx context.Context, namespace string) bool {
	failures := e.list(ctx, namespace).Failed
	e.sayUnlisted(ctx, failures)
	return len(failures) > 0
}

func (e *explainer) sayUnlisted(ctx context.Context, failures []kube.ListError) {
	for _, failed := range failures {
		name := failed.Kind.GroupResource().String()
		crd, err := e.Client.Extensions.ApiextensionsV1().CustomResourceDefinitions().Get(ctx, name, metav1.GetOptions{})
		if err == nil && kube.ConversionWebhook(crd) != "" && kube.BlamesConversion(failed.Err) {
			e.add(fmt.Sprintf("CustomResourceDefinition %s: its conversion webhook at %s fails (%v); is it being served?", name, kube.ConversionWebhook(crd), failed.Err))
		} else {
			e.add(failed.Error())
		}
	}
}
