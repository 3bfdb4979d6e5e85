package nodes

import (
	"context"
	"encoding/json"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// A Journal remembers the states that one suite has set, and what they replaced. The zero value is empty.
type Journal struct {
	mu      sync.Mutex
	changes map[types.UID]change
}

// A change is to an object's state. before is "" if it had none.
type change struct {
	object        kube.Object
	before, after string
}

func (j *Journal) note(o kube.Object, state string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.changes == nil {
		j.changes = map[types.UID]change{}
	}
	c, known := j.changes[o.UID]
	if !known {
		c = change{object: kube.Named(o.Kind, o.Namespace, o.Name), before: stateOf(o)}
		c.object.UID = o.UID
	}
	c.after = state
	j.changes[o.UID] = c
}

// Objects returns those whose states have been set.
func (j *Journal) Objects() (objects []kube.Object) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, c := range j.changes {
		objects = append(objects, c.object)
	}
	return objects
}

func (j *Journal) changeTo(o kube.Object) change {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.changes[o.UID]
}

func stateAnnotation(o kube.Object) string {
	if o.Kind.Is("nodes") {
		return kubelet.NodeAnnotation
	}
	return kubelet.StateAnnotation
}

func stateOf(o kube.Object) string { return o.Annotations[stateAnnotation(o)] }

// setState notes the change first, because a write that seems to fail may still have happened.
func (s *simulator) setState(ctx context.Context, o kube.Object, state string, journal *Journal) error {
	journal.note(o, state)
	return s.annotate(ctx, o, state)
}

func (s *simulator) Undo(ctx context.Context, journal *Journal) error {
	return kube.ForEach(journal.Objects(), func(o kube.Object) error {
		c := journal.changeTo(o)
		err := kube.Poll(ctx, func() (bool, error) {
			now, exists, err := s.client.Get(ctx, o.Kind, o.Namespace, o.Name, o.UID)
			if !exists || stateOf(now) != c.after {
				return true, err
			}
			return unlessRaced(true, s.annotate(ctx, now, c.before))
		})
		if err != nil || !o.Kind.Is("nodes") {
			return err
		}
		return s.awaitNode(ctx, o.Name)
	})
}

// annotate sets an object's state, or removes it for "". If o has a resource version, annotate
// fails unless the object is at that version.
func (s *simulator) annotate(ctx context.Context, o kube.Object, state string) error {
	var patch struct {
		Metadata struct {
			ResourceVersion string             `json:"resourceVersion,omitempty"`
			Annotations     map[string]*string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.ResourceVersion = o.ResourceVersion
	patch.Metadata.Annotations = map[string]*string{stateAnnotation(o): nil}
	if state != "" {
		patch.Metadata.Annotations[stateAnnotation(o)] = &state
	}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	_, err = s.client.Metadata.Resource(o.Kind.GroupVersionResource).Namespace(o.Namespace).Patch(ctx, o.Name, types.MergePatchType, body, metav1.PatchOptions{})
	return err
}
