package config

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"

	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

const maxNodes = 500

// Variables are the environment variables at one moment.
type Variables struct{ values map[string]string }

// ReadVariables is the only place where kcmenv reads its environment.
func ReadVariables() Variables {
	values := map[string]string{}
	for _, variable := range os.Environ() {
		name, value, _ := strings.Cut(variable, "=")
		if runtime.GOOS == "windows" {
			name = strings.ToUpper(name)
		}
		values[name] = value
	}
	return Variables{values: values}
}

// Getenv returns a variable's value, or "".
func (v Variables) Getenv(name string) string { return v.values[name] }

// UsesExisting reports whether to use an existing cluster. As in envtest, the UseExistingCluster
// field overrides USE_EXISTING_CLUSTER.
func (v Variables) UsesExisting(field *bool) bool {
	return ptr.Deref(field, strings.EqualFold(v.Getenv("USE_EXISTING_CLUSTER"), "true"))
}

// ControllerList returns KCM_CONTROLLERS.
func (v Variables) ControllerList() controllers.List {
	return controllers.List{Origin: "KCM_CONTROLLERS", Text: v.Getenv("KCM_CONTROLLERS")}
}

// InterruptCase returns KCM_INTERRUPT.
func (v Variables) InterruptCase() string { return strings.TrimSpace(v.Getenv("KCM_INTERRUPT")) }

// NodeCount returns the number of nodes to simulate: KCM_NODES if it is set, or else count. origin
// names the field or flag that count came from, for errors.
func (v Variables) NodeCount(origin string, count int) (int, error) {
	if text := strings.TrimSpace(v.Getenv("KCM_NODES")); text != "" {
		var err error
		if count, err = strconv.Atoi(text); err != nil {
			return 0, fmt.Errorf("KCM_NODES: %q is not a number of nodes; give one from 0 to %d", text, maxNodes)
		}
		origin = "KCM_NODES"
	}
	if count < 0 || count > maxNodes {
		return 0, fmt.Errorf("%s: cannot simulate %d nodes; give a number from 0 to %d", origin, count, maxNodes)
	}
	return count, nil
}

// boolean returns the named variable's value if it is set, or else field.
func (v Variables) boolean(name string, field bool) (bool, error) {
	text := strings.TrimSpace(v.Getenv(name))
	if text == "" {
		return field, nil
	}
	value, err := strconv.ParseBool(strings.ToLower(text))
	if err != nil {
		return false, fmt.Errorf("%s: %q is not a boolean; set it to true or false", name, text)
	}
	return value, nil
}

// timeout returns field if it is set, or else the named variable's value, or
// else envtest's default.
func (v Variables) timeout(name string, field time.Duration) (time.Duration, error) {
	text := v.Getenv(name)
	if field != 0 {
		return field, nil
	} else if text == "" {
		return 20 * time.Second, nil
	}
	value, err := time.ParseDuration(text)
	if err != nil {
		return 0, fmt.Errorf("%s: %q is not a duration; use a form such as 60s", name, text)
	}
	return value, nil
}
