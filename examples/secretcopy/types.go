// Package secretcopy is an example of a multi-cluster operator. It runs on a hub cluster,
// and copies Secrets from there into member clusters.
package secretcopy

import (
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Copied is a member's status once it has the Secret.
const Copied = "Copied"

// A SecretCopy asks for the Secret of the same name to be copied.
type SecretCopy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec   Spec   `json:"spec"`
	Status Status `json:"status"`
}

// Spec says where the copies go.
type Spec struct {
	Members         []string `json:"members"`
	TargetNamespace string   `json:"targetNamespace"`
}

// Status maps each member's name to Copied, or to the error that occurred there.
type Status struct {
	Members map[string]string `json:"members,omitempty"`
}

// DeepCopyObject implements runtime.Object.
func (s *SecretCopy) DeepCopyObject() runtime.Object {
	duplicate := *s
	duplicate.ObjectMeta, duplicate.Spec.Members, duplicate.Status.Members = *s.DeepCopy(), slices.Clone(s.Spec.Members), maps.Clone(s.Status.Members)
	return &duplicate
}

// SecretCopyList is a list of SecretCopies.
type SecretCopyList struct { //nolint:revive // The name is the kind's.
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []SecretCopy `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (l *SecretCopyList) DeepCopyObject() runtime.Object {
	list := &SecretCopyList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for _, item := range l.Items {
		list.Items = append(list.Items, *item.DeepCopyObject().(*SecretCopy))
	}
	return list
}

// AddToScheme registers the kinds.
func AddToScheme(scheme *runtime.Scheme) {
	version := schema.GroupVersion{Group: "example.com", Version: "v1"}
	scheme.AddKnownTypes(version, &SecretCopy{}, &SecretCopyList{})
	metav1.AddToGroupVersion(scheme, version)
}
