package deletions

import (
	"cmp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// current brings the Record up to date, and locks it.
func (r *Record) current() (unlock func()) {
	r.log.Sync()
	r.mu.Lock()
	return r.mu.Unlock
}

// Lifetime returns when an object was created, and when its deletion was asked for. The times are
// more exact than the object's own, and deleted is zero if it is not known.
func (r *Record) Lifetime(o kube.Object) (created, deleted time.Time) {
	defer r.current()()
	create, _ := r.history.created.Get(audit.RefOf(o))
	gone, _ := r.history.deleted.Get(o.UID)
	return cmp.Or(create.at, o.CreationTimestamp.Time), gone.at
}

// LastDeleted returns the UID of the last deleted object that had o's name, or "".
func (r *Record) LastDeleted(o kube.Object) types.UID {
	defer r.current()()
	uid, _ := r.history.lastDeleted.Get(audit.RefOf(o))
	return uid
}

// Collected returns what the garbage collector has deleted in a namespace, or anywhere for "". The
// objects have their names, UIDs and owners, but no kind.
func (r *Record) Collected(namespace string) []kube.Object {
	defer r.current()()
	return slices.DeleteFunc(r.history.collected.Values(), func(o kube.Object) bool { return namespace != "" && o.Namespace != namespace })
}

// NamespaceDeletedBefore reports whether a namespace's deletion was asked for before a time.
func (r *Record) NamespaceDeletedBefore(namespace string, at time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	asked, deleted := r.history.namespaceDeleted.Get(namespace)
	return deleted && asked.Before(at)
}
