package rbac

import (
	"net/http"
	"regexp"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

// secondRefusal matches the message of a denial that the event's authorization decision does not
// show: a denial of impersonation, or of the create that an apply or an update turns out to be.
var secondRefusal = regexp.MustCompile(`^\S+(?: "([^"]*)")? is forbidden: User ".*" cannot (\S+) resource "([^"/]+)(?:/(.+?))?" in API group "(.*?)"(?: in the namespace "(.+?)")?`)

// bareRefusal matches the message with which older Kubernetes versions deny such a create.
var bareRefusal = regexp.MustCompile(`^\S+ "[^"]*" is forbidden: (?:RBAC: .*)?$`)

// When RBAC stops a user from granting permissions that the user does not hold, its message
// lists each missing rule on a line. These patterns parse those lines.
var (
	unheldRule = regexp.MustCompile(`(?m)^\{.*Verbs:.*\}$`)
	ruleField  = regexp.MustCompile(`(\w+):\["(.*?)"\]`)
)

func denialsOf(e *audit.Event) []Denial {
	user, ref, message := e.AuthorizedUser(), e.ObjectRef, e.ResponseStatus.Message
	if e.ResponseStatus.Code != http.StatusForbidden || e.ByControlPlane() {
		return nil
	}
	// The API server authorizes a request for a Namespace as if it were inside that
	// namespace, so a Role there can allow it.
	if ref.Is("namespaces") {
		ref.Namespace = ref.Name
	}
	path, _, _ := strings.Cut(e.RequestURI, "?")
	forbidden := e.Annotations["authorization.k8s.io/decision"] == "forbid"
	switch match := secondRefusal.FindStringSubmatch(message); {
	case forbidden && ref.Resource != "":
		return []Denial{{
			User: user, Verb: e.Verb, Group: ref.APIGroup, Resource: ref.Resource,
			Subresource: ref.Subresource, Namespace: ref.Namespace, Name: ref.Name,
		}}
	// envtest's health check is refused until the built-in roles exist.
	case forbidden && (user != "system:anonymous" || path != "/healthz"):
		return []Denial{{User: user, Verb: e.Verb, Resource: path}}
	case match != nil:
		return []Denial{{User: user, Name: match[1], Verb: match[2], Resource: match[3], Subresource: match[4], Group: match[5], Namespace: match[6]}}
	case (e.Verb == "patch" || e.Verb == "update") && bareRefusal.MatchString(message):
		return []Denial{{User: user, Verb: "create", Group: ref.APIGroup, Resource: ref.Resource, Namespace: ref.Namespace, Name: ref.Name}}
	case strings.Contains(message, "attempting to grant RBAC permissions not currently held"):
		return unheld(user, ref.Namespace, message)
	case strings.HasSuffix(message, "must have cluster-admin privileges to use the aggregationRule"):
		return []Denial{{User: user, Verb: "escalate", Group: ref.APIGroup, Resource: ref.Resource}}
	default:
		return nil
	}
}

func unheld(user, namespace, message string) []Denial {
	var denials []Denial
	for _, line := range unheldRule.FindAllString(message, -1) {
		rule := map[string][]string{"ResourceNames": {""}}
		for _, field := range ruleField.FindAllStringSubmatch(line, -1) {
			rule[field[1]] = strings.Split(field[2], `" "`)
		}
		for _, verb := range rule["Verbs"] {
			for _, path := range rule["NonResourceURLs"] {
				denials = append(denials, Denial{User: user, Verb: verb, Resource: path})
			}
			for _, group := range rule["APIGroups"] {
				for _, resource := range rule["Resources"] {
					resource, subresource, _ := strings.Cut(resource, "/")
					for _, name := range rule["ResourceNames"] {
						denials = append(denials, Denial{User: user, Verb: verb, Group: group, Resource: resource, Subresource: subresource, Namespace: namespace, Name: name})
					}
				}
			}
		}
	}
	return denials
}
