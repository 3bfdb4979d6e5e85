package flags

import (
	"maps"
	"slices"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// FromCommandLine returns the flags on a command line that another tool has built. It
// normalizes the other spellings that the binaries accept: a single dash for etcd, and
// underscores for the API server.
func FromCommandLine(args []string) Given {
	given := Given{Configured: envtest.EmptyArguments()}
	for _, arg := range args {
		if name, rest, hasValue := strings.Cut(arg, "="); strings.HasPrefix(name, "-") {
			if arg = "--" + strings.ReplaceAll(strings.TrimLeft(name, "-"), "_", "-"); hasValue {
				arg += "=" + rest
			}
		}
		given.Legacy = append(given.Legacy, arg)
	}
	return given
}

// Asks reports whether the command line sets any of the named boolean flags, such as "help".
func (g Given) Asks(names ...string) bool {
	return slices.ContainsFunc(g.Legacy, func(arg string) bool {
		name, value, _ := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		return strings.HasPrefix(arg, "--") && slices.Contains(names, name) && value != "false"
	})
}

// Append puts flags at the end of a command line, where they win over earlier ones.
func Append(args []string, added map[string]string) []string {
	args = slices.Clone(args)
	for _, name := range slices.Sorted(maps.Keys(added)) {
		args = append(args, "--"+name+"="+added[name])
	}
	return args
}

// BuffersAudit reports whether the API server buffers audit events. The buffered events are lost
// unless it stops gracefully.
func BuffersAudit(given Given) bool {
	return given.Value("audit-log-mode") == "batch" || given.Decided("audit-webhook-config-file")
}

// EndWatches returns the flag that makes the API server close open watches when it stops
// gracefully. Without the flag, it waits a minute for them.
func EndWatches(given Given) map[string]string {
	const name = "shutdown-watch-termination-grace-period"
	if given.Decided(name) {
		return nil
	}
	return map[string]string{name: "1s"}
}
