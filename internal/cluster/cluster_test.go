package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestAStartEndsAtAFailureAndIsUndoneInReverse(t *testing.T) {
	failure := errors.New("out of order")
	for name, test := range map[string]struct {
		second func(cancel func()) error
		want   error
		did    string
	}{
		"all goes well": {func(func()) error { return nil }, nil, "1 2 3 -3 -2 -1"},
		"a step fails":  {func(func()) error { return failure }, failure, "1 2 -2 -1"},
		"a step overlooks a cancellation": {func(cancel func()) error {
			cancel()
			return nil
		}, context.Canceled, "1 2 -2 -1"},
	} {
		ctx, cancel := context.WithCancel(t.Context())
		var did []string
		var cleanups stack
		numbered := func(i int) step {
			return func(context.Context) error {
				did = append(did, fmt.Sprint(i))
				cleanups.push(func() error {
					did = append(did, fmt.Sprint(-i))
					return failure
				})
				if i == 2 {
					return test.second(cancel)
				}
				return nil
			}
		}
		err := take(ctx, numbered(1), numbered(2), numbered(3))
		cancel()
		first, second := cleanups.unwind(), cleanups.unwind()
		if !errors.Is(err, test.want) || strings.Join(did, " ") != test.did || first == nil || second != nil {
			t.Errorf("%s: got %v, then %v and %v, after %q", name, err, first, second, did)
		}
	}
}

func TestAGuestsSettingsAreComparedWithItsHosts(t *testing.T) {
	withNodes, err := controllers.Select(controllers.KnownCatalog().WithNodes(true))
	kit.Must(t, err)
	plain, twoNodes := backend.Features{Controllers: controllers.Basic()}, backend.Features{Nodes: 2, Controllers: withNodes.Names()}
	older := backend.Features{Controllers: controllers.Basic(), Available: controllers.Basic()}
	for name, test := range map[string]struct {
		host             backend.Features
		fields           config.Fields
		list             string
		failure, warning string
	}{
		"the defaults":                     {host: plain},
		"less than the host has":           {host: twoNodes, fields: config.Fields{Nodes: 1}, list: "+job"},
		"nodes":                            {host: plain, fields: config.Fields{Nodes: 3}, failure: `"kcmenv up --nodes 3"`},
		"controllers":                      {host: plain, list: "+job,+resourcequota", failure: `"kcmenv up --controllers +job,+resourcequota"`},
		"both":                             {host: twoNodes, fields: config.Fields{Nodes: 3}, list: "+resourcequota", failure: `"kcmenv up --nodes 3 --controllers +resourcequota"`},
		"what the host's version lacks":    {host: older, list: "+storage"},
		"a default controller that is off": {host: plain, list: "-gc", warning: `"kcmenv up --controllers=-gc"`},
		"fast deletion":                    {host: plain, fields: config.Fields{FastNamespaceDeletion: true}, warning: `"kcmenv up --fast-namespace-deletion"`},
		"finished pods":                    {host: plain, fields: config.Fields{FinishPodDeletion: true}, warning: `"kcmenv up --finish-pod-deletion"`},
		"the manager's flags": {
			host: plain, fields: config.Fields{Manager: config.Manager{Args: envtest.EmptyArguments().Set("v", "4")}}, warning: "flags do nothing",
		},
	} {
		cfg, logged := config.Config{Fields: test.fields, Lists: []controllers.List{{Text: test.list}}}, &kit.Buffer{}
		cfg.Manager.Args = cmp.Or(cfg.Manager.Args, envtest.EmptyArguments())
		err := checkAsGuest(cfg, test.host, "up", logged.Logger())
		warnings := strings.Join(logged.Lines("kcmenv: "), "\n")
		if (err == nil) != (test.failure == "") || (warnings == "") != (test.warning == "") {
			t.Errorf("%s: got the error %v and the warnings %q", name, err, warnings)
		}
		kit.WantText(t, fmt.Sprint(err), test.failure)
		kit.WantText(t, warnings, test.warning)
	}
}
