package manifest

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"
)

// CRDs returns the CustomResourceDefinitions in files and folders, by envtest's rules. Of several
// with the same name, the last one wins. A kustomize patch of a CRD is skipped.
func CRDs(paths []string, mustExist bool) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	crds, err := read[apiextensionsv1.CustomResourceDefinition](paths, mustExist, "CustomResourceDefinition", "")
	if err != nil {
		return nil, fmt.Errorf("read the CRDs: %w", err)
	}
	return LastOfEachName(slices.DeleteFunc(crds, func(crd *apiextensionsv1.CustomResourceDefinition) bool {
		return crd.Spec.Names.Kind == "" || crd.Spec.Group == ""
	})), nil
}

// LastOfEachName returns crds with only the last CRD of each name. It never returns nil.
func LastOfEachName(crds []*apiextensionsv1.CustomResourceDefinition) []*apiextensionsv1.CustomResourceDefinition {
	kept := []*apiextensionsv1.CustomResourceDefinition{}
	for _, crd := range crds {
		kept = append(slices.DeleteFunc(kept, func(earlier *apiextensionsv1.CustomResourceDefinition) bool { return earlier.Name == crd.Name }), crd)
	}
	return kept
}

// Webhooks are admission webhook configurations.
type Webhooks struct {
	Mutating   []*admissionv1.MutatingWebhookConfiguration
	Validating []*admissionv1.ValidatingWebhookConfiguration
}

// ReadWebhooks returns the configurations in files and folders.
func ReadWebhooks(paths []string, mustExist bool) (Webhooks, error) {
	version := admissionv1.SchemeGroupVersion.String()
	mutating, err := read[admissionv1.MutatingWebhookConfiguration](paths, mustExist, "MutatingWebhookConfiguration", version)
	validating, otherErr := read[admissionv1.ValidatingWebhookConfiguration](paths, mustExist, "ValidatingWebhookConfiguration", version)
	if err := cmp.Or(err, otherErr); err != nil {
		return Webhooks{}, fmt.Errorf("read the webhook configurations: %w", err)
	}
	return Webhooks{Mutating: mutating, Validating: validating}, nil
}

type installable interface {
	apiextensionsv1.CustomResourceDefinition | admissionv1.MutatingWebhookConfiguration | admissionv1.ValidatingWebhookConfiguration
}

// read decodes the objects of one kind, which must have the apiVersion if one is given.
func read[T installable](paths []string, mustExist bool, kind, apiVersion string) ([]*T, error) {
	var files []string
	for _, path := range paths {
		found, err := Files(path)
		if err != nil && (mustExist || !errors.Is(err, fs.ErrNotExist)) {
			return nil, err
		}
		// As in envtest, a README among the results of a glob does no harm.
		files = append(files, slices.DeleteFunc(found, func(file string) bool { return !HasManifestName(file) })...)
	}
	decoded, errs := make([][]*T, len(files)), make([]error, len(files))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, file := range files {
		group.Go(func() error {
			decoded[i], errs[i] = readFile[T](file, kind, apiVersion)
			return nil
		})
	}
	_ = group.Wait() // The errors are in errs, in file order, so every run reports the same one.
	return slices.Concat(decoded...), cmp.Or(errs...)
}

func readFile[T installable](file, kind, apiVersion string) (decoded []*T, err error) {
	content, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	objects, err := Parse(file, content, kind)
	for _, o := range objects {
		if o.Kind != kind {
			continue
		}
		if apiVersion != "" && o.APIVersion != apiVersion {
			return nil, o.Blame(fmt.Errorf("a %s needs apiVersion %s, not %q", kind, apiVersion, o.APIVersion))
		}
		object := new(T)
		if err := yaml.Unmarshal(o.Text, object); err != nil {
			return nil, o.Blame(err)
		}
		decoded = append(decoded, object)
	}
	return decoded, err
}
