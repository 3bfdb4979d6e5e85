package writes

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func byTest(verb, object string) audit.Event { return audittest.Done("test", verb, object) }

func writtenSince(x *Index, since time.Time) string {
	kinds, complete := x.Since(since, "")
	if !complete {
		return "unknown"
	}
	var found []string
	for resource, written := range kinds {
		for _, name := range written.Names {
			found = append(found, resource.String()+" "+kube.QualifiedName(name.Namespace, name.Name))
		}
		if written.Others {
			found = append(found, "any "+resource.String())
		}
	}
	slices.Sort(found)
	return strings.Join(found, ", ")
}

func TestWhatCountsAsWritten(t *testing.T) {
	dryRun := byTest("patch", "secrets shop/a")
	dryRun.RequestURI += "?dryRun=All"
	for name, test := range map[string]struct {
		event audit.Event
		want  string
	}{
		"a create":           {byTest("create", "secrets shop/a"), "secrets shop/a"},
		"a generated name":   {byTest("create", "secrets shop/"), "any secrets"},
		"an update":          {byTest("update", "namespaces default"), "namespaces default"},
		"a status":           {byTest("patch", "pods/status shop/a"), "pods shop/a"},
		"a delete":           {byTest("delete", "secrets shop/a"), "secrets shop/a"},
		"a collection":       {audittest.Failed(byTest("deletecollection", "secrets shop/"), http.StatusForbidden), "any secrets"},
		"a time-out":         {audittest.Failed(byTest("update", "secrets shop/a"), http.StatusGatewayTimeout), "any secrets"},
		"a refusal":          {audittest.Failed(byTest("update", "secrets shop/a"), http.StatusConflict), ""},
		"a read":             {byTest("get", "secrets shop/a"), ""},
		"a dry run":          {dryRun, ""},
		"a namespace's turn": {audittest.Done(kube.NamespaceUser, "deletecollection", "secrets shop/"), ""},
	} {
		log := audittest.New(t)
		x := NewIndex(log.Log)
		since := time.Now()
		log.Add(test.event)
		if got := writtenSince(x, since); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestNothingIsKnownFromBeforeAGap(t *testing.T) {
	log := audittest.New(t)
	x := NewIndex(log.Log)
	before := time.Now()
	log.Add(audittest.Begun(byTest("create", "secrets shop/a")))
	log.Lose()
	after := time.Now()
	log.Add(byTest("create", "secrets shop/b"))
	if early, late := writtenSince(x, before), writtenSince(x, after); early != "unknown" || late != "secrets shop/b" {
		t.Errorf("got %q from before the gap and %q from after it", early, late)
	}
	if ids, complete := x.Unfinished("shop"); len(ids) > 0 || complete {
		t.Errorf("got the unfinished writes %q, and that they are complete: %t", ids, complete)
	}
}

func TestTheIndexDoesNotGrowWithNamespacesThatHaveGone(t *testing.T) {
	log := audittest.New(t)
	x := NewIndex(log.Log)
	for i := range 300 {
		name := fmt.Sprint("test-", i)
		finalizer := []string{kube.OwnUser, kube.NamespaceUser, kube.ManagerUser}[i%3]
		log.Add(byTest("create", "namespaces "+name), byTest("create", "secrets "+name+"/a"), byTest("delete", "namespaces "+name),
			audittest.Done(finalizer, "delete", "secrets "+name+"/a"), audittest.Done(finalizer, "update", "namespaces/finalize "+name),
			// The namespace controller still comes by after a sweep.
			audittest.Done(kube.NamespaceUser, "deletecollection", "secrets "+name+"/"))
	}
	if names := len(x.namespaces[""].kinds[kube.NamespaceKind().GroupResource()].names); len(x.namespaces) > 1 || names > keptNames {
		t.Errorf("it holds %d namespaces, and %d of their names", len(x.namespaces)-1, names)
	}

	log.Add(byTest("create", "secrets forced/a"), byTest("delete", "namespaces forced"), byTest("update", "namespaces/finalize forced"))
	if x.namespaces["forced"] == nil {
		t.Error("what is left in a namespace that a test has finalized is forgotten")
	}
}
