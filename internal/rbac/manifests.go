// Package rbac applies an operator's RBAC manifests, logs in as its account, and tells what RBAC
// has refused.
package rbac

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	strictjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/kcmenv/envtest-kcm/internal/manifest"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// A resource is one account, role or binding, and where it was read.
type resource struct {
	object client.Object
	origin string
}

// readManifests reads files, and the manifests directly in folders.
func readManifests(paths []string) ([]resource, error) {
	var resources []resource
	for _, path := range paths {
		files, err := manifest.Files(path)
		if err != nil {
			return nil, fmt.Errorf("%w; give the path of a manifest file or folder, absolute or relative to the test's package", err)
		}
		files = slices.DeleteFunc(files, func(file string) bool { return file != path && strings.HasPrefix(filepath.Base(file), ".") })
		if len(files) == 0 {
			return nil, fmt.Errorf("%s holds no .yaml, .yml or .json file; sub-folders are not read", path)
		}
		for _, file := range files {
			content, err := readFile(file)
			if err != nil {
				return nil, err
			}
			found, err := parseManifests(file, content)
			if err != nil {
				return nil, err
			}
			resources = append(resources, found...)
		}
	}
	return resources, nil
}

func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, manifest.MaxSize+1))
	if len(content) > manifest.MaxSize {
		return nil, fmt.Errorf("%s is larger than the limit of %d MiB; pass a file with only the RBAC objects", path, manifest.MaxSize>>20)
	}
	return content, err
}

func parseManifests(name string, content []byte) (resources []resource, err error) {
	objects, err := manifest.Parse(name, content, "ServiceAccount", "Role", "ClusterRole", "RoleBinding", "ClusterRoleBinding")
	for _, o := range objects {
		if object, err := decode(o); err != nil {
			return nil, o.Blame(err)
		} else if object != nil {
			resources = append(resources, resource{object: object, origin: o.Origin})
		}
	}
	return resources, err
}

func newObject(kind string) client.Object {
	switch kind {
	case "ServiceAccount":
		return &corev1.ServiceAccount{}
	case "Role":
		return &rbacv1.Role{}
	case "ClusterRole":
		return &rbacv1.ClusterRole{}
	case "RoleBinding":
		return &rbacv1.RoleBinding{}
	case "ClusterRoleBinding":
		return &rbacv1.ClusterRoleBinding{}
	default:
		return nil
	}
}

// decode decodes an account, role or binding. It returns nil for any other object.
func decode(o manifest.Object) (client.Object, error) {
	object, want := newObject(o.Kind), rbacv1.SchemeGroupVersion.String()
	if o.Kind == "ServiceAccount" {
		want = "v1"
	}
	group, _, hasGroup := strings.Cut(o.APIVersion, "/")
	switch {
	case object == nil && group == rbacv1.GroupName:
		return nil, fmt.Errorf("%s has no kind %q", printable.Name(o.APIVersion), o.Kind)
	case object == nil, hasGroup && group != rbacv1.GroupName && !strings.HasPrefix(group, "rbac."):
		return nil, nil // Other groups have kinds of the same names.
	case o.APIVersion != want:
		return nil, fmt.Errorf("a %s needs apiVersion %s, not %q", o.Kind, want, o.APIVersion)
	}
	document, err := yaml.YAMLToJSON(o.Text)
	if err != nil {
		return nil, err
	}
	// A misspelt field would silently change what is granted.
	unknown, err := strictjson.UnmarshalStrict(document, object)
	if err := errors.Join(append(unknown, err)...); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Kind, err)
	}
	if object.GetName() == "" {
		return nil, fmt.Errorf("the %s has no metadata.name", o.Kind)
	}
	object.GetObjectKind().SetGroupVersionKind(o.GroupVersionKind())
	return object, nil
}
