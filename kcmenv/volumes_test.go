package kcmenv_test

import (
	"fmt"
	"net/netip"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func defaultClass() *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: kit.Meta("", "standard")}
}

func podWithClaim(namespace, name, claim string) *corev1.Pod {
	pod := kit.Pod(namespace, name)
	kit.Mount(&pod.Spec, "data", corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}})
	return pod
}

func TestAVolumeIsProvisionedExpandedProtectedAndReclaimed(t *testing.T) {
	env, c, ns := nodes.use(t)
	claim, pod := kit.Claim(ns, "data"), podWithClaim(ns, "db", "data")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(claim), c.Add(pod)))
	c.Merge(claim, `{"spec":{"resources":{"requests":{"storage":"5Gi"}}}}`)
	kit.Must(t, env.WaitForReady(t.Context(), claim))
	volume := &corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}
	if c.WantPresent(claim, volume); claim.Status.Capacity.Storage().String() != "5Gi" || volume.Spec.Capacity.Storage().String() != "5Gi" {
		t.Errorf("the claim has %s and the volume %s, want 5Gi", claim.Status.Capacity.Storage(), volume.Spec.Capacity.Storage())
	}
	c.Remove(claim)
	wantStuck(t, env, claim, "in use by Pod db")
	c.Remove(pod)
	c.AwaitGone(pod, claim, volume)
}

// The scheduler's race cannot be forced, so a second claim keeps the pod in the state that the race leaves it in.
func TestTheSchedulerIsRemindedOfABoundClaim(t *testing.T) {
	env, c, ns := nodes.use(t)
	bound, never, pod := kit.Claim(ns, "bound"), kit.Claim(ns, "never"), podWithClaim(ns, "db", "never")
	never.Spec.StorageClassName = ptr.To("")
	c.Add(never)
	c.AwaitWarning(c.Add(pod), "unbound immediate")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(bound)))
	c.WantPresent(bound)
	volume := &corev1.PersistentVolume{ObjectMeta: kit.Meta("", bound.Spec.VolumeName)}
	kit.Eventually(t, func() error {
		c.WantPresent(volume)
		return kit.Lacks(fmt.Sprint(volume.ManagedFields), "kcmenv-nudge")
	})
}

func TestAClassOfTheTestsBindsLateAndRetains(t *testing.T) {
	env, c, ns := nodes.use(t)
	claim := kit.Claim(ns, "data")
	claim.Spec.StorageClassName, claim.Spec.VolumeMode = &ns, ptr.To(corev1.PersistentVolumeBlock)
	awaitUnready(t, env, c.Add(claim), "does not exist; create it with the provisioner kcmenv/simulated")
	c.Add(&storagev1.StorageClass{
		ObjectMeta: kit.Meta("", ns), Provisioner: "kcmenv/simulated",
		VolumeBindingMode: ptr.To(storagev1.VolumeBindingWaitForFirstConsumer), ReclaimPolicy: ptr.To(corev1.PersistentVolumeReclaimRetain),
	})
	awaitUnready(t, env, claim, "binds only once a pod that uses the claim is scheduled")
	pod := podWithClaim(ns, "db", "data")
	pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: "node-3"}
	pod.Spec.Containers[0].VolumeMounts, pod.Spec.Containers[0].VolumeDevices = nil, []corev1.VolumeDevice{{Name: "data", DevicePath: "/dev/data"}}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(pod), claim))

	c.WantPresent(claim)
	volume := &corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}
	c.WantPresent(volume)
	kit.WantText(t, fmt.Sprint(volume.Spec.NodeAffinity), "zone-3")
	c.Remove(pod)
	c.Remove(claim)
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(volume) && volume.Status.Phase == corev1.VolumeReleased, "the volume is %s", volume.Status.Phase)
	})
	wantStuck(t, env, volume, "nobody has deleted it")
	c.Merge(volume, `{"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`)
	c.AwaitGone(volume)
}

func TestOnlyALoadBalancerWithNoClassGetsAnAddress(t *testing.T) {
	env, c, ns := nodes.use(t)
	classy, plain := kit.Service(ns, "classy"), kit.Service(ns, "web")
	classy.Spec.Type, classy.Spec.LoadBalancerClass, plain.Spec.Type = corev1.ServiceTypeLoadBalancer, ptr.To("example.com/other"), corev1.ServiceTypeLoadBalancer
	c.Add(classy)
	awaitUnready(t, env, c.Add(plain), "no ready endpoint; no pod matches its selector app=web")
	c.Add(kit.Pod(ns, "web"))
	kit.Must(t, env.WaitForReady(t.Context(), plain))
	if c.WantPresent(plain); !netip.MustParsePrefix("198.18.0.0/15").Contains(netip.MustParseAddr(plain.Status.LoadBalancer.Ingress[0].IP)) {
		t.Errorf("got %+v", plain.Status)
	}
	c.Merge(plain, `{"spec":{"loadBalancerIP":"127.0.0.9"}}`)
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(plain) && plain.Status.LoadBalancer.Ingress[0].IP == "127.0.0.9", "got %+v", plain.Status)
	})
	kit.WantError(t, env.WaitForReady(briefly(t), classy), "no address", "example.com/other")
}
