package standin

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

// settingsFile passes the Settings to a Session's stand-ins, and is in the same folder as
// they are. Environment variables would not do: they would also reach a suite that imports
// kcmenv, and override its fields.
const settingsFile = "settings.json"

// Settings are the flags of "kcmenv inject". Stand-ins in a folder made by "kcmenv use
// --inject" have no settings.
type Settings struct {
	// Controllers holds lists, each of which is applied on top of the one before.
	Controllers                              []string
	Version, Logs                            string
	Nodes                                    int
	FastNamespaceDeletion, FinishPodDeletion bool
	// Socket is the path of the Session's socket. NewSession replaces any outer Session's with its own.
	Socket string
}

// OuterSettings returns those of the "kcmenv inject" that this process runs under, or the zero value.
func OuterSettings(variables config.Variables) (Settings, error) {
	outer, found := binaries.FindStandIn(variables.Getenv("TEST_ASSET_KUBE_APISERVER"))
	if !found {
		return Settings{}, nil
	}
	return readSettings(outer.Dir)
}

func (s Settings) write(dir string) error {
	encoded, err := json.Marshal(s)
	return errors.Join(err, os.WriteFile(filepath.Join(dir, settingsFile), encoded, 0o600))
}

func readSettings(dir string) (s Settings, _ error) {
	encoded, err := os.ReadFile(filepath.Join(dir, settingsFile))
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	} else if err != nil {
		return s, err
	}
	return s, json.Unmarshal(encoded, &s)
}

func (s Settings) fields(defaultIndexURL string) config.Fields {
	return config.Fields{
		Mode: config.Injected, StartTimeout: startPatience,
		Nodes: s.Nodes, FastNamespaceDeletion: s.FastNamespaceDeletion, FinishPodDeletion: s.FinishPodDeletion,
		Binaries: binaries.Request{Download: s.Version != "", Version: s.Version}, DefaultIndexURL: defaultIndexURL,
		Manager: config.Manager{Args: envtest.EmptyArguments()},
		Extras:  config.Extras{Verb: "inject", Artifacts: s.Logs, FlagLists: s.Controllers},
	}
}
