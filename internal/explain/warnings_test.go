package explain

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestWhichWarningsAreOvercome(t *testing.T) {
	const ready = `"status": {"conditions": [{"type": "Ready", "status": "True"}]}`
	const unschedulable = `"status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": `
	for name, test := range map[string]struct {
		kind, reason, now string
		want              bool
	}{
		"a pod that is gone":                  {"Pod", "FailedMount", "", true},
		"a pod that is ready":                 {"Pod", "FailedMount", ready, true},
		"a pod that still waits":              {"Pod", "FailedMount", `"spec": {"nodeName": "n"}`, false},
		"a pod that was scheduled":            {"Pod", "FailedScheduling", `"spec": {"nodeName": "n"}`, true},
		"a pod that is still unschedulable":   {"Pod", "FailedScheduling", unschedulable + `"the message"}]}`, false},
		"a pod that waits for something else": {"Pod", "FailedScheduling", unschedulable + `"another"}]}`, true},
		"a pod whose state was ignored":       {"Pod", kubelet.InvalidAnnotation, ready, false},
		"an object that became ready since":   {"Widget", "Wobbly", `"metadata": {"resourceVersion": "6"}, ` + ready, true},
		"an object that was ready before":     {"Widget", "Wobbly", `"metadata": {"resourceVersion": "4"}, ` + ready, false},
		"an object that is gone":              {"Widget", "Wobbly", "", false},
	} {
		warning := corev1.Event{
			ObjectMeta: metav1.ObjectMeta{ResourceVersion: "5"}, Reason: test.reason, Message: "the message",
			InvolvedObject: corev1.ObjectReference{APIVersion: "v1", Kind: test.kind, UID: "1"},
		}
		var now *subject
		if test.now != "" {
			content := &unstructured.Unstructured{}
			kit.Must(t, content.UnmarshalJSON([]byte(`{"kind": "`+test.kind+`", `+test.now+`}`)))
			s := subjectOf(kube.Core(test.kind, true), content)
			now = &s
		}
		if got := overcome(warning, now); got != test.want {
			t.Errorf("%s: overcome is %t", name, got)
		}
	}
}
