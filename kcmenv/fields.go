package kcmenv

import (
	"reflect"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

// copyFields copies envtest's fields between an Environment and an envtest.Environment, in
// either direction. A field that only a newer envtest has keeps its zero value.
func copyFields[To, From Environment | envtest.Environment](to *To, from From) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[envtest.Environment]()) {
		target, source := reflect.ValueOf(to).Elem().FieldByName(field.Name), reflect.ValueOf(from).FieldByName(field.Name)
		if target.CanSet() && source.IsValid() && source.Type() == target.Type() {
			target.Set(source)
		}
	}
}

func (m *ControllerManager) fields() config.Fields {
	return config.Fields{
		Mode:            config.Alone,
		Manager:         config.Manager{Controllers: m.Controllers, Args: m.Configure(), Out: m.Out, Err: m.Err},
		Binaries:        binaries.Request{Paths: map[string]string{binaries.ControllerManager: m.Path}},
		DefaultIndexURL: DefaultBinaryAssetsIndexURL,
	}
}

func (e *Environment) fields(extras config.Extras) config.Fields {
	f := e.ControllerManager.fields()
	f.Mode, f.UseExistingCluster, f.Extras = config.Own, e.UseExistingCluster, extras
	f.StartTimeout, f.StopTimeout, f.AttachOutput = e.ControlPlaneStartTimeout, e.ControlPlaneStopTimeout, e.AttachControlPlaneOutput
	f.FastNamespaceDeletion, f.FinishPodDeletion, f.Nodes = e.FastNamespaceDeletion, e.FinishPodDeletion, e.Nodes

	b := &f.Binaries
	b.AssetsDirectory, b.Download, b.Version, b.IndexURL = e.BinaryAssetsDirectory, e.DownloadBinaryAssets, e.DownloadBinaryAssetsVersion, e.DownloadBinaryAssetsIndexURL
	b.Paths[binaries.Kubectl] = e.ControlPlane.KubectlPath
	if etcd := e.ControlPlane.Etcd; etcd != nil {
		b.Paths[binaries.Etcd] = etcd.Path
	}
	if server := e.ControlPlane.APIServer; server != nil {
		b.Paths[binaries.APIServer] = server.Path
	}
	return f
}
