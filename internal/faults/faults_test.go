package faults

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/http"
	"path"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func request(t *testing.T, line string, body []byte) *http.Request {
	method, url, _ := strings.Cut(line, " ")
	r, err := http.NewRequest(method, url, bytes.NewReader(body))
	kit.Must(t, err)
	return r
}

// The names are those that could be taken for a part of the path.
func TestParseReadsEveryPathThatAClientMakes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	for range 2000 {
		want := Request{Verb: "list", Version: "v1", Ref: audit.Ref{APIGroup: pick("", "apps"), Resource: pick("pods", "namespaces", "apis")}}
		root, within := path.Join("/api", "v1"), ""
		if want.APIGroup != "" {
			root = path.Join("/apis", want.APIGroup, "v1")
		}
		if want.Resource != "namespaces" && pick("namespaced", "") != "" {
			want.Namespace = pick("shop", "namespaces", "status", "api")
			within = path.Join("namespaces", want.Namespace)
		}
		if want.Name = pick("", "db", "status", "namespaces"); want.Name != "" {
			want.Verb, want.Subresource = "get", pick("", "status", "finalize")
		}
		url := path.Join(pick("/", "/proxy/cluster-1"), root, within, want.Resource, want.Name, want.Subresource)
		if got := Parse(request(t, "GET "+url, nil)); got != want {
			t.Fatalf("%s: got %+v, want %+v", url, got, want)
		}
	}
	for _, url := range []string{"/", "/api", "/apis/apps/v1", "/healthz"} {
		if got := Parse(request(t, "GET "+url, nil)); got != (Request{}) {
			t.Errorf("%s: got %+v", url, got)
		}
	}
}

func TestARefusalMatchesAsRBACDoes(t *testing.T) {
	const pods = " /api/v1/namespaces/shop/pods"
	lines := []string{
		"POST" + pods, "GET" + pods, "GET" + pods + "?watch=true", "DELETE" + pods, "PUT" + pods + "/db", "PUT" + pods + "/db/status",
		"PATCH" + pods + "/web/status", "PUT /api/v1/namespaces/other/pods/db", "PUT /apis/example.com/v1/namespaces/shop/pods/db",
	}
	for _, test := range []struct{ verb, namespace, name, want string }{
		{"create", "", "", "x........"},
		{"create", "shop", "db", "x........"},
		{"create", "shop", "web", "........."},
		{"list", "", "", ".x......."},
		{"watch", "", "", "..x......"},
		{"delete", "", "", "........."},
		{"deletecollection", "", "", "...x....."},
		{"update", "", "", "....x..x."},
		{"update", "shop", "", "....x...."},
		{"update/status", "", "", ".....x..."},
		{"*/status", "", "", ".....xx.."},
		{"*", "shop", "", "xxxxxxx.."},
	} {
		refusal, err := NewRefusal(test.verb, audit.Ref{Resource: "pods", Namespace: test.namespace, Name: test.name}, errors.ErrUnsupported)
		kit.Must(t, err)
		got := ""
		for _, line := range lines {
			r := request(t, line, []byte(`{"metadata":{"name":"db"}}`))
			got += map[bool]string{true: "x", false: "."}[refusal.Matches(Parse(r), r)]
		}
		if got != test.want {
			t.Errorf("%s matches %s, want %s", refusal, got, test.want)
		}
	}
	for _, verb := range []string{"", "Create", "apply", "update/", "update/Status", "update status", "create,update", "update/status/x"} {
		_, err := NewRefusal(verb, audit.Ref{}, errors.ErrUnsupported)
		kit.WantError(t, err, "is unknown", "update/status")
	}
}

func TestBodiesAreReadInBothEncodings(t *testing.T) {
	for _, mediaType := range []string{runtime.ContentTypeJSON, runtime.ContentTypeProtobuf} {
		info, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), mediaType)
		encode := func(object runtime.Object) []byte {
			return []byte(runtime.EncodeOrDie(scheme.Codecs.EncoderForVersion(info.Serializer, corev1.SchemeGroupVersion), object))
		}
		pod := kit.Pod("shop", "db")
		pod.ResourceVersion = "7"
		if got := Metadata(encode(pod)); got.Kind != "Pod" || got.Name != "db" || got.ResourceVersion != "7" {
			t.Errorf("%s: got %v", mediaType, got)
		}
		status := encode(&metav1.Status{Message: "no"})
		if Message(status) != "no" || Metadata(status).Name != "" {
			t.Errorf("%s: got the message %q and the metadata %v", mediaType, Message(status), Metadata(status))
		}
	}
}
