package kcmtest

import (
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/settle"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// ExpectError lets a reconcile keep failing with an error that contains text, without failing
// [Settle]. The test fails at its end if no such error occurred.
//
// It also covers a panic, whose text begins with "panic: ", and a request that RBAC refuses.
func ExpectError(t T, env *kcmenv.Environment, text string) {
	t.Helper()
	c := running(t, env, "ExpectError")
	if c == nil {
		return
	}
	if text == "" {
		t.Fatalf("kcmtest.ExpectError: the text is empty, and would excuse every error; give a part of the one that you expect")
		return
	}
	expectation := c.Operator().Expect(testOf(t), text)
	t.Cleanup(func() {
		t.Helper()
		if !expectation.End() {
			t.Errorf("kcmtest.ExpectError: no reconcile failed with an error that contains %q", text)
		}
	})
}

// Refuse answers the operator's matching requests with err, until lift is called or the test ends.
// The verb is as in RBAC, with an optional subresource: "create", "update/status", "*". obj gives
// the kind, and the namespace and name where it has them. lift retries what failed, and settles.
//
// An error from package apierrors reaches the operator as the API server's answer, and any other as a
// failure to reach the server. A reconcile that fails after a refusal does not fail [Settle].
//
// The test's own requests are not refused, nor are those in other tests' namespaces, nor those that fill
// the manager's cache. A read from that cache makes no request, and so cannot be refused.
func Refuse(t T, env *kcmenv.Environment, verb string, obj client.Object, err error) (lift func()) {
	t.Helper()
	c := running(t, env, "Refuse")
	if c == nil {
		return func() {}
	}
	ctx, cancel := limit(t, c)
	defer cancel()
	refusal, problem := c.Refusal(ctx, verb, obj, err)
	if problem != nil {
		t.Fatalf("kcmtest.Refuse: %v", problem)
		return func() {}
	}
	inPlace := c.Operator().Refuse(testOf(t), refusal)
	t.Cleanup(func() {
		t.Helper()
		inPlace.Lift()
		if !inPlace.Used() {
			t.Logf("kcmtest.Refuse: the operator made no request that matched %s; a read from its cache makes none", refusal)
		}
	})
	return func() {
		t.Helper()
		inPlace.Lift()
		await(t, env, "Refuse", settle.Subject.Settle)
	}
}
