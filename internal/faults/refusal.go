package faults

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const anything = "*"

var verbs = []string{"get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", anything}

// A Refusal answers some requests with an error.
type Refusal struct {
	// given is the verb with its subresource.
	given, verb string
	// target's namespace and name are "" to match any.
	target audit.Ref
	err    error
}

// NewRefusal returns the refusal of a verb, such as "create" or "update/status", on a target.
func NewRefusal(verb string, target audit.Ref, err error) (Refusal, error) {
	if err == nil {
		return Refusal{}, errors.New("the error is nil; give the one that the operator is to get, such as apierrors.NewServiceUnavailable")
	}
	plain, subresource, divided := strings.Cut(verb, "/")
	if !slices.Contains(verbs, plain) || divided && subresource == "" || strings.ContainsAny(subresource, "/ ") || subresource != strings.ToLower(subresource) {
		return Refusal{}, fmt.Errorf(`the verb %q is unknown; use one of %s, and add any subresource as in "update/status"`, verb, strings.Join(verbs, ", "))
	}
	target.Subresource = subresource
	if verb == anything {
		target.Subresource = anything
	}
	return Refusal{given: verb, verb: plain, target: target, err: err}, nil
}

// String returns a phrase such as `"create" on secrets`.
func (f Refusal) String() string {
	return strings.TrimSpace(fmt.Sprintf("%q on %s %s", f.given, f.target.GroupResource(), kube.QualifiedName(f.target.Namespace, f.target.Name)))
}

// Matches reports whether a request is one to refuse. r is the same request.
func (f Refusal) Matches(request Request, r *http.Request) bool {
	switch {
	case request.GroupResource() != f.target.GroupResource():
		return false
	case f.verb != anything && f.verb != request.Verb:
		return false
	case f.target.Subresource != anything && f.target.Subresource != request.Subresource:
		return false
	case f.target.Namespace != "" && f.target.Namespace != request.Namespace:
		return false
	default:
		return f.target.Name == "" || f.target.Name == cmp.Or(request.Name, Metadata(Body(r)).Name)
	}
}

// Answer returns what a RoundTripper should.
func (f Refusal) Answer(r *http.Request) (*http.Response, error) { return Fail(r, f.err) }

// Fail answers a request without sending it. An API error arrives as it would from the API server.
// Any other arrives as a failure to reach the server, which wraps it.
func Fail(r *http.Request, answer error) (*http.Response, error) {
	if r.Body != nil {
		_ = r.Body.Close()
	}
	var fromServer apierrors.APIStatus
	if !errors.As(answer, &fromServer) {
		return nil, answer
	}
	status := fromServer.Status()
	status.TypeMeta, status.Status = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, metav1.StatusFailure
	if status.Code < http.StatusBadRequest {
		status.Code = http.StatusInternalServerError
	}
	body, err := json.Marshal(status)
	if err != nil {
		return nil, err
	}
	// There is no Retry-After, because client-go would hide the error by trying again.
	return &http.Response{
		StatusCode: int(status.Code), Status: fmt.Sprint(status.Code, " ", http.StatusText(int(status.Code))),
		Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Body: io.NopCloser(bytes.NewReader(body)), Request: r,
	}, nil
}
