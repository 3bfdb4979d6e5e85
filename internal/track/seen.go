package track

import (
	"sync"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Versions holds the resource version of each object of one kind.
type Versions map[types.NamespacedName]string

// FromCache returns the options for a list that the API server answers from the cache that feeds its
// watches. Any other list can wait 100 ms for that cache to confirm that it is current.
func FromCache() metav1.ListOptions { return metav1.ListOptions{ResourceVersion: "0"} }

// VersionsOf returns the versions of a list's items.
func VersionsOf(list runtime.Object) (Versions, error) {
	versions := make(Versions, meta.LenList(list))
	return versions, meta.EachListItem(list, func(item runtime.Object) error {
		object, err := meta.Accessor(item)
		if err == nil {
			versions[nameOf(object)] = object.GetResourceVersion()
		}
		return err
	})
}

func nameOf(object metav1.Object) types.NamespacedName {
	return types.NamespacedName{Namespace: object.GetNamespace(), Name: object.GetName()}
}

// Seen holds what a watch's handler has dealt with. An informer's own last resource version does not
// show that, because bookmarks are rare and handlers run later. The zero value has seen nothing.
type Seen struct {
	mu       sync.Mutex
	versions Versions
	newest   uint64
}

// Note notes that the handler has returned from an object's event.
func (s *Seen) Note(object metav1.Object, gone bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.versions == nil {
		s.versions = Versions{}
	}
	s.newest = max(s.newest, kube.VersionOf(object.GetResourceVersion()))
	if gone {
		delete(s.versions, nameOf(object))
	} else {
		s.versions[nameOf(object)] = object.GetResourceVersion()
	}
}

// Newest returns the highest resource version that the handler has seen.
func (s *Seen) Newest() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest
}

// Missed returns the objects that the handler has not seen as they are listed, or not seen go.
func (s *Seen) Missed(listed Versions) (missed []types.NamespacedName) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, version := range listed {
		if seen, known := s.versions[name]; !known || seen != version {
			missed = append(missed, name)
		}
	}
	for name := range s.versions {
		if _, exists := listed[name]; !exists {
			missed = append(missed, name)
		}
	}
	return missed
}
