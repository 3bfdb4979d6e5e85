package audit

import (
	"context"
	"net/url"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const announcementPrefix = kube.UserAgent + "/action?"

// Announce returns a context for one of kcmenv's own requests. If the request succeeds,
// action is added to the deletion log. The action is encoded in the user agent, so every
// process that follows the audit log records it.
func Announce(ctx context.Context, action Action) context.Context {
	return kube.WithUserAgent(ctx, announcementPrefix+url.Values{"actor": {action.Actor}, "verb": {action.Verb}, "reason": {action.Reason}}.Encode())
}

// announced returns the action that Announce attached to the event's request, if any.
func (e *event) announced() (Action, bool) {
	query, found := strings.CutPrefix(e.UserAgent, announcementPrefix)
	if !found || e.User.Username != kube.OwnUser {
		return Action{}, false
	}
	values, err := url.ParseQuery(query)
	return newAction(values.Get("actor"), values.Get("verb"), e.ObjectRef, values.Get("reason")), err == nil
}
