// Package faults understands an operator's requests, and makes up the answers of an API server that
// refuses them.
package faults

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

// A Request is an HTTP request in the terms of RBAC.
type Request struct {
	Verb string
	// Ref is empty for a request that is not about a resource, such as discovery.
	audit.Ref
	Version string
	DryRun  bool
}

// Parse returns what a request asks for. The name of an object to create is in the body, so it is left out.
func Parse(r *http.Request) Request {
	parts := strings.Split(strings.Trim(r.URL.Path, "/"), "/")
	// A proxy may put a prefix before the API's path.
	root := slices.IndexFunc(parts, func(part string) bool { return part == "api" || part == "apis" })
	if root < 0 {
		return Request{}
	}
	if parts[root] == "api" {
		parts = slices.Insert(parts, root+1, "")
	}
	// The padding stands for the parts that a path may lack.
	parts = append(parts[root+1:], make([]string, 7)...)
	query := r.URL.Query()
	request := Request{Version: parts[1], DryRun: query.Has("dryRun")}
	request.APIGroup, parts = parts[0], parts[2:]
	if parts[0] == "namespaces" && !slices.Contains([]string{"", "status", "finalize"}, parts[2]) {
		request.Namespace, parts = parts[1], parts[2:]
	}
	request.Resource, request.Name, request.Subresource = parts[0], parts[1], parts[2]
	if request.Resource == "" {
		return Request{}
	}
	request.Verb = verbOf(r.Method, request.Name != "", query.Get("watch") == "true" || query.Get("watch") == "1")
	return request
}

func verbOf(method string, named, watch bool) string {
	switch {
	case method == http.MethodPost:
		return "create"
	case method == http.MethodPut:
		return "update"
	case method == http.MethodPatch:
		return "patch"
	case method == http.MethodDelete && named:
		return "delete"
	case method == http.MethodDelete:
		return "deletecollection"
	case named:
		return "get"
	case watch:
		return "watch"
	default:
		return "list"
	}
}

// Stores reports whether the request is to change what the API server stores. Most creates on a
// subresource, such as a token or an exec, are not.
func (r Request) Stores() bool {
	switch r.Verb {
	case "create":
		return slices.Contains([]string{"", "eviction", "binding"}, r.Subresource) && !r.DryRun
	case "update", "patch", "delete", "deletecollection":
		return r.Subresource != "proxy" && !r.DryRun
	default:
		return false
	}
}

// protobufPrefix begins every body in Kubernetes' protobuf encoding.
const protobufPrefix = "k8s\x00"

// Metadata returns the kind and the metadata of the object in a body, or nothing if it holds none.
func Metadata(body []byte) (object metav1.PartialObjectMetadata) {
	encoded, isProtobuf := bytes.CutPrefix(body, []byte(protobufPrefix))
	if !isProtobuf {
		_ = json.Unmarshal(body, &object)
		return object
	}
	var envelope runtime.Unknown
	// Every kind has its metadata in the first field, but that of a Status or a list has another type.
	if envelope.Unmarshal(encoded) == nil && envelope.Kind != "Status" && !strings.HasSuffix(envelope.Kind, "List") {
		_ = object.Unmarshal(envelope.Raw)
	}
	object.Kind = envelope.Kind
	return object
}

// Body returns a copy of what a request sends, or nil.
func Body(r *http.Request) []byte {
	if r.GetBody == nil {
		return nil
	}
	reader, err := r.GetBody()
	if err != nil {
		return nil
	}
	defer reader.Close()
	body, _ := io.ReadAll(reader) // It is in memory.
	return body
}

// Message returns the message of the Status in a body, or "".
func Message(body []byte) string {
	var status metav1.Status
	var envelope runtime.Unknown
	if encoded, isProtobuf := bytes.CutPrefix(body, []byte(protobufPrefix)); !isProtobuf {
		_ = json.Unmarshal(body, &status)
	} else if envelope.Unmarshal(encoded) == nil {
		_ = status.Unmarshal(envelope.Raw)
	}
	return status.Message
}
