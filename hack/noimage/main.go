// Noimage runs a command while a webhook gives the state ImagePullBackOff to each new
// pod whose image matches a pattern. Some conformance specs need an image that cannot be pulled.
//
// Usage: noimage PATTERN COMMAND...
package main

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"

	"github.com/go-logr/logr"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func main() {
	ctrl.SetLogger(logr.Discard())
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	if len(args) < 2 {
		return errors.New("usage: noimage PATTERN COMMAND [ARGUMENTS]")
	}
	images, err := regexp.Compile(args[0])
	if err != nil {
		return err
	}
	server := httptest.NewTLSServer(&admission.Webhook{Handler: steerer{images}})
	defer server.Close()
	if err := register(server); err != nil {
		return err
	}
	command := exec.Command(args[1], args[2:]...)
	command.Stdout, command.Stderr = os.Stdout, os.Stderr
	return command.Run()
}

type steerer struct{ images *regexp.Regexp }

func (s steerer) Handle(_ context.Context, request admission.Request) admission.Response {
	var pod corev1.Pod
	if err := json.Unmarshal(request.Object.Raw, &pod); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	if !slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return s.images.MatchString(c.Image) }) {
		return admission.Allowed("")
	}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, "kcmenv/pod-state", string(kcmenv.PodNoImage))
	steered, err := json.Marshal(pod)
	if err != nil {
		return admission.Errored(http.StatusInternalServerError, err)
	}
	return admission.PatchResponseFromRaw(request.Object.Raw, steered)
}

func register(server *httptest.Server) error {
	config, err := ctrl.GetConfig()
	if err != nil {
		return err
	}
	c, err := client.New(config, client.Options{})
	if err != nil {
		return err
	}
	authority := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	return c.Create(context.Background(), &admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "noimage"},
		Webhooks: []admissionv1.MutatingWebhook{{
			Name:         "noimage.example.com",
			ClientConfig: admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: authority},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
			}},
			SideEffects: ptr.To(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
		}},
	})
}
