package activity

import (
	"net/http"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func mine(home string) bool { return home != "theirs" }

func observing(t *testing.T) (audittest.Log, *requests) {
	log, r := audittest.New(t), newRequests()
	log.Subscribe(r)
	return log, r
}

func TestATallyCountsOnlyChangesWithinItsScope(t *testing.T) {
	log, r := observing(t)
	dryRun := audittest.Done("admin", "create", "secrets mine/dry")
	dryRun.RequestURI += "?dryRun=All"
	poll := audittest.Done("admin", "patch", "secrets mine/polled")
	poll.AuditID = audit.MarkTimed(&http.Request{Header: http.Header{}}).Header.Get("Audit-Id")
	log.Add(
		audittest.Done("admin", "create", "secrets mine/real"), dryRun, poll,
		audittest.Done(kube.ManagerUser, "update", "pods theirs/pod"),
		audittest.Done("admin", "delete", "namespaces theirs"),
		audittest.Done(kube.ManagerUser, "patch", "events mine/event"),
		audittest.Done("admin", "update", "leases.coordination.k8s.io mine/lease"),
		audittest.Done("admin", "get", "secrets mine/read"),
		audittest.Failed(audittest.Done("admin", "update", "secrets mine/refused"), http.StatusConflict),
	)
	got := r.tally(mine, time.Time{})
	kit.WantText(t, got.lastChange, "create secrets mine/real")
	if !got.worked.IsZero() || got.servedOthers.IsZero() || len(got.failures) > 0 {
		t.Errorf("got %+v", got)
	}
	log.Lose()
	kit.WantText(t, r.tally(mine, time.Time{}).lastChange, "does not show")
}

func TestAControllersReadIsUnfinishedUntilItEnds(t *testing.T) {
	log, r := observing(t)
	own, others := audittest.Done(kube.CollectorUser, "get", "secrets mine/owner"), audittest.Done(kube.CollectorUser, "get", "secrets theirs/owner")
	own.AuditID, others.AuditID = "own", "others"
	log.Add(audittest.Begun(own), audittest.Begun(others))
	kit.WantText(t, r.tally(mine, time.Time{}).unfinished, "get secrets mine/owner")
	log.Add(own)
	if got := r.tally(mine, time.Time{}); got.unfinished != "" || !got.serving {
		t.Errorf("got %+v, want only the other test's request to be left", got)
	}
}

func TestABackOffIsWaitedForUntilItIsLong(t *testing.T) {
	log, r := observing(t)
	l := &look{Monitor: &Monitor{requests: r}}
	for failures := 1; failures <= 10; failures++ {
		log.Add(audittest.Failed(audittest.Done(kube.ManagerUser, "create", "pods mine/"), http.StatusForbidden))
		l.before, l.timers = r.tally(mine, time.Time{}), nil
		kit.Must(t, l.findRetries(t.Context()))
		if got, want := l.timers[0].from.Sub(l.before.failures[0].at), 5*time.Millisecond<<(failures-1); got != want {
			t.Errorf("after %d failures, the retry is due in %s, want %s", failures, got, want)
		}
	}
	log.Add(audittest.Done(kube.ManagerUser, "create", "pods mine/"))
	if failures := r.tally(mine, time.Time{}).failures; len(failures) > 0 {
		t.Errorf("a success leaves the failures %v", failures)
	}
}

func TestANamespaceIsPendingUntilItsControllerHasSeenTheLastChange(t *testing.T) {
	log, r := observing(t)
	for _, step := range []struct {
		user, verb, object string
		pending            bool
	}{
		{"admin", "delete", "namespaces mine", true},
		{"namespace-controller", "get", "namespaces mine", false},
		{"namespace-controller", "deletecollection", "secrets mine/", false},
		{"admin", "update", "secrets mine/held", true},
		{"namespace-controller", "update", "namespaces/finalize mine", false},
		{"admin", "create", "secrets mine/successor", false},
	} {
		event := audittest.Done(step.user, step.verb, step.object)
		if step.user != "admin" {
			event.User.Username = kube.ManagerUser
		}
		log.Add(event)
		if pending := len(r.terminating(mine)) > 0; pending != step.pending {
			t.Errorf("after %v, it is pending: %t", step, pending)
		}
	}
}
