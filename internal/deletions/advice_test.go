package deletions

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func answered(e audit.Event, body string) audit.Event {
	e.ResponseObject = json.RawMessage(body)
	return e
}

func marked(id string, e audit.Event) audit.Event {
	e.AuditID = id
	return e
}

func operators(e audit.Event) audit.Event { return marked("operator-1", e) }

func selecting(selector string, e audit.Event) audit.Event {
	e.RequestURI += "?labelSelector=" + url.QueryEscape(selector)
	return e
}

func TestAdviceGoesToATestThatStillWantsWhatWasCollected(t *testing.T) {
	do := func(verb, object string) audit.Event {
		return marked("test-1-first-", audittest.Done("test", verb, object))
	}
	const laterWait, nextTest = "test-1-second-", "test-2-first-"
	ahead := func(e audit.Event, by time.Duration) audit.Event { return audittest.At(e, time.Now().Add(by)) }
	one := func(e ...audit.Event) []audit.Event { return e }
	const child, children, poll, reuse = "configmaps shop/child", "configmaps shop/", "waiting in vain", "before reusing the name"
	for name, test := range map[string]struct {
		// The collector deletes the child between before and after, with deleted as the response.
		before  []audit.Event
		deleted string
		after   []audit.Event
		want    string
	}{
		"a poll of the kind":         {after: audittest.Poll(do("list", children), 20), want: poll},
		"a poll of all namespaces":   {after: audittest.Poll(do("list", "configmaps"), 20), want: poll},
		"a poll of a successor":      {after: append(one(operators(do("create", child))), audittest.Poll(do("get", child), 20)...), want: poll},
		"a poll by its labels":       {after: audittest.Poll(selecting("app in (shop)", do("list", children)), 20), want: poll},
		"a poll by other labels":     {after: audittest.Poll(selecting("app=other", do("list", children)), 20)},
		"a second wait":              {after: append(one(do("list", children)), audittest.Poll(marked(laterWait, do("list", children)), 20)...)},
		"a wait after an early read": {before: one(ahead(do("list", children), time.Second)), after: audittest.Poll(ahead(marked(laterWait, do("list", children)), time.Second), 20)},
		"a long second wait":         {after: append(one(do("list", children)), audittest.Poll(marked(laterWait, do("list", children)), 40)...), want: poll},
		"a poll after a create":      {after: append(one(do("create", "secrets shop/next")), audittest.Poll(do("list", children), 20)...)},
		"a long poll after a create": {after: append(one(do("create", "secrets shop/next")), audittest.Poll(do("list", children), 40)...), want: poll},
		"a long poll much later":     {after: audittest.Poll(ahead(do("list", children), time.Minute), 40), want: poll},
		"a short poll":               {after: audittest.Poll(do("list", children), 3)},
		"a poll of another kind":     {after: audittest.Poll(do("list", "secrets shop/"), 20)},
		"a poll of another name":     {after: audittest.Poll(do("get", "configmaps shop/other"), 20)},
		"a poll much later":          {after: audittest.Poll(ahead(do("list", children), time.Minute), 20)},
		"the operator's poll":        {after: audittest.Poll(operators(do("list", children)), 20)},
		"a poll in the next test":    {after: append(one(marked(nextTest, do("create", "secrets shop/next"))), audittest.Poll(marked(nextTest, do("list", children)), 40)...)},
		"a poll of what is held":     {deleted: `{"metadata": {"finalizers": ["held"]}}`, after: audittest.Poll(do("list", children), 20)},
		"a poll of what was held": {
			deleted: `{"metadata": {"finalizers": ["held"]}}`, want: poll,
			after: append(one(operators(do("update", child))), audittest.Poll(do("list", children), 20)...),
		},
		"a conflict":              {after: one(audittest.Failed(do("update", child), http.StatusConflict)), want: "a request to update it was refused"},
		"a write of the status":   {after: one(audittest.Failed(do("patch", "configmaps/status shop/child"), http.StatusNotFound)), want: "a request to patch its status got NotFound"},
		"the operator's conflict": {after: one(operators(audittest.Failed(do("update", child), http.StatusConflict)))},
		"a successor's conflict":  {after: one(do("create", child), audittest.Failed(do("update", child), http.StatusConflict))},

		"a name that is reused, and its old child read": {before: one(ahead(do("create", "secrets shop/owner"), 0), ahead(do("get", child), time.Millisecond)), want: reuse},
		"a name that is only reused":                    {before: one(do("create", "secrets shop/owner"))},
		"a name that the operator reuses":               {before: one(operators(do("create", "secrets shop/owner")), ahead(do("get", child), time.Millisecond))},
		"a name whose old child a controller made": {
			before: one(audittest.Done(kube.ManagerUser, "create", children), do("create", "secrets shop/owner"), ahead(do("get", child), time.Millisecond)),
		},
	} {
		t.Run(name, func(t *testing.T) {
			_, log, logged := newRecord(t)
			log.Add(answered(ahead(do("delete", "secrets shop/owner"), -time.Minute), `{"details": {"uid": "6871dcd2-3a46-478a-a953-0c07f654750f"}}`))
			collection := collected("shop/child")
			if test.deleted != "" {
				collection[1] = answered(collection[1], test.deleted)
			}
			log.Add(slices.Concat(test.before, collection, test.after)...)
			advice := logged.Lines()[1:]
			if test.want == "" && len(advice) > 0 || test.want != "" && len(advice) != 1 {
				t.Fatalf("logged %q", advice)
			}
			for _, line := range advice {
				kit.WantText(t, line, test.want, "garbage collector", "owner Secret owner", "DeleteAndWait")
			}
		})
	}
}

func TestAControllersReasonIsTrueOrLeftOut(t *testing.T) {
	const owned = `"metadata": {"ownerReferences": [{"kind": "StatefulSet", "name": "pg"}]}`
	const evicted = `"status": {"conditions": [{"type": "DisruptionTarget", "status": "True", "message": "Taint manager: deleting due to NoExecute taint"}]}`
	for _, test := range []struct{ controller, pod, want string }{
		{"replicaset-controller", `"metadata": {"ownerReferences": [{"kind": "ReplicaSet", "name": "web"}]}`, "ReplicaSet web no longer needs it"},
		{"statefulset-controller", owned, ""},
		{"node-controller", owned + "," + evicted, "Taint manager: deleting due to NoExecute taint"},
		{"pod-garbage-collector", owned, ""},
	} {
		deleted := answered(audittest.Done(kube.ManagerUser, "delete", "pods shop/pg-0"), "{"+test.pod+"}")
		deleted.UserAgent = "kube-controller-manager/" + test.controller
		if got := whyDeleted(&deleted); got != test.want {
			t.Errorf("%s: got %q, want %q", test.controller, got, test.want)
		}
	}
}

func TestWithoutMarksOnlyASuccessorWithNoOwnerIsTheTests(t *testing.T) {
	for _, unowned := range []bool{true, false} {
		record, log, logged := newRecord(t)
		stop := record.Follow(func(context.Context, metav1.OwnerReference) (kube.OwnerSearch, error) {
			return kube.OwnerSearch{UnownedNamesake: unowned}, nil
		})
		log.Add(answered(audittest.Done("client", "delete", "secrets shop/owner"), `{"details": {"uid": "6871dcd2-3a46-478a-a953-0c07f654750f"}}`))
		log.Add(audittest.Done("client", "create", "secrets shop/owner"))
		log.Add(collected("shop/child")...)
		log.Add(audittest.Failed(audittest.Done("client", "get", "configmaps shop/child"), http.StatusNotFound))
		kit.Eventually(t, func() error { return kit.Unless(len(logged.Lines()) > 1, "logged %q", logged.Lines()) })
		stop()
		if told := len(logged.Lines("before reusing the name")) > 0; told != unowned {
			t.Errorf("unowned is %t, and the log has %q", unowned, logged.Lines())
		}
	}
}
