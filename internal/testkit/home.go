package testkit

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// portsFolder is where envtest reserves ports, in the user's cache folder.
const portsFolder = "kubebuilder-envtest"

// moveHome hides the user's stores and caches from the tests. The XDG variables alone
// would not do, because macOS ignores them. Go keeps its own caches and settings.
func moveHome(home string) error {
	output, err := exec.Command("go", "env", "-json", "GOCACHE", "GOMODCACHE", "GOPATH", "GOENV").Output()
	if err != nil {
		return fmt.Errorf("ask for Go's folders: %w", err)
	}
	settings := map[string]string{
		"HOME": home, "XDG_DATA_HOME": "", "XDG_CACHE_HOME": "",
		"NETRC": cmp.Or(os.Getenv("NETRC"), filepath.Join(os.Getenv("HOME"), ".netrc")),
	}
	if err := json.Unmarshal(output, &settings); err != nil {
		return err
	}
	oldCache, noOldCache := os.UserCacheDir()
	for name, value := range settings {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	cache, err := os.UserCacheDir()
	if err == nil {
		err = os.MkdirAll(cache, 0o755)
	}
	if err != nil || noOldCache != nil {
		return err
	}
	// The programs that a test starts must not take ports that other packages' tests have reserved.
	return os.Symlink(filepath.Join(oldCache, portsFolder), filepath.Join(cache, portsFolder))
}
