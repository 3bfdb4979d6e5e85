package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// surveyLines is the length at which a survey stops explaining further terminating objects.
	surveyLines = 200
	briefLines  = 6
	// firstPass is how long after a namespace's deletion the namespace controller has made its
	// first attempt to empty it. It allows for the timestamp being rounded down to a second.
	firstPass = 7 * time.Second
)

// A Scope says what Survey looks at.
type Scope struct {
	// Namespace is "" for the whole cluster.
	Namespace string
	// Unready adds the objects that are not ready to those that are terminating.
	Unready bool
	// Brief asks for a short survey, for a report that the user did not request.
	Brief bool
}

// Findings are the lines of a survey.
type Findings struct {
	// Stuck explains the terminating objects, and names the kinds that could not be listed. Unready
	// explains the objects that are not ready.
	Stuck, Unready []string
	// Waiting is set only by a brief survey. It has a single line for all the namespaces that were
	// deleted just now, since most suites end by deleting theirs.
	Waiting []string
}

// Survey explains all the objects in a scope.
func (c Cluster) Survey(ctx context.Context, scope Scope) (found Findings, _ error) {
	listing, err := c.listScope(ctx, scope.Namespace)
	if err != nil {
		return found, err
	}
	var namespaces, waiting, others []kube.Object
	setAside := scope.Brief && !c.Fast && c.Status(controllers.Namespace).Runs()
	for _, o := range kube.Filter(listing.Objects, kube.Object.Terminating) {
		switch {
		case !o.Kind.Is("namespaces"):
			others = append(others, o)
		case setAside && time.Since(o.DeletionTimestamp.Time) < firstPass:
			waiting = append(waiting, o)
		default:
			namespaces = append(namespaces, o)
		}
	}
	if len(waiting) > 0 {
		found.Waiting = []string{NameGroup("Namespace", waiting[0].Name, len(waiting)) + ": the namespace controller starts only after 5s; " + cure.FastNamespaces}
	}
	limit := surveyLines
	if scope.Brief {
		limit = briefLines
	}
	// Namespaces come first, because explaining one also explains its contents.
	found.Stuck = withUnlisted(c.ExplainAll(ctx, slices.Concat(namespaces, others), limit), listing.Failed)
	if scope.Unready {
		found.Unready = c.Unready(ctx, listing.Objects)
	}
	return found, nil
}

func (c Cluster) listScope(ctx context.Context, namespace string) (kube.Listing, error) {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return kube.Listing{}, err
	}
	listing := c.Client.List(ctx, api.Kinds, namespace)
	if namespace == "" {
		return listing, nil
	}
	itself, exists, err := c.Client.Get(ctx, kube.NamespaceKind(), "", namespace, "")
	if exists {
		listing.Objects = append(listing.Objects, itself)
	} else if err == nil {
		return listing, fmt.Errorf("there is no namespace %q", namespace)
	}
	return listing, nil
}

// withUnlisted adds the failures that the lines do not mention already.
func withUnlisted(lines []string, failures []kube.ListError) []string {
	refused, said := 0, strings.Join(lines, "\n")
	for _, failed := range failures {
		if kube.Refused(failed.Err) {
			refused++
		} else if !strings.Contains(said, failed.Kind.GroupResource().String()) {
			lines = append(lines, failed.Error())
		}
	}
	if refused > 0 {
		lines = append(lines, fmt.Sprintf("%d kinds were not looked at, because this user may not list them", refused))
	}
	return lines
}
