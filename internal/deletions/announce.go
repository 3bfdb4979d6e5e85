package deletions

import (
	"context"
	"net/url"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const announcementPrefix = kube.UserAgent + "/action?"

// Announce returns a context for one of kcmenv's own requests. If the request succeeds,
// action is added to the deletion log. The action is encoded in the user agent, so every
// process that follows the audit log records it.
func Announce(ctx context.Context, action Action) context.Context {
	return kube.WithUserAgent(ctx, announcementPrefix+url.Values{"actor": {action.Actor}, "verb": {action.Verb}, "reason": {action.Reason}}.Encode())
}

// announcement returns the action that Announce attached to the event's request, if any.
func announcement(e *audit.Event) (Action, bool) {
	query, found := strings.CutPrefix(e.UserAgent, announcementPrefix)
	if !found || e.User.Username != kube.OwnUser {
		return Action{}, false
	}
	values, err := url.ParseQuery(query)
	action := newAction(values.Get("actor"), values.Get("verb"), e.ObjectRef, values.Get("reason"))
	action.byKcmenv = true
	return action, err == nil
}
