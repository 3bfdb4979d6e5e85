package ginkgo_test

import (
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

var foreground = client.PropagationPolicy(metav1.DeletePropagationForeground)

var _ = Describe("With only the import changed, a spec", func() {
	It("invents an owner", func() {
		fixture := configMap("default", "invented-fixture")
		fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: uuid.NewUUID()}}
		Expect(c.Create(ctx, fixture)).To(Succeed())
		// With no pause between the requests, only the one that fails can bring the explanation.
		Consistently(get).WithArguments(fixture).Within(time.Minute).ProbeEvery(0).Should(Succeed())
	})

	It("deletes a dependent by hand", func() {
		owner, child := family("default", "by-hand")
		Expect(c.Delete(ctx, owner)).To(Succeed())
		loseTheRace(child)
		Expect(c.Delete(ctx, child)).To(Succeed())
	})

	It("strips foregroundDeletion", func() {
		owner := configMap("default", "stripped")
		Expect(c.Create(ctx, owner)).To(Succeed())
		Expect(c.Delete(ctx, owner, foreground)).To(Succeed())
		loseTheRace(owner)
		Expect(c.Patch(ctx, owner, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`)))).To(Succeed())
	})

	It("looks at half-deleted state", func() {
		owner := configMap("default", "half-deleted")
		Expect(c.Create(ctx, owner)).To(Succeed())
		Expect(c.Delete(ctx, owner, foreground)).To(Succeed())
		loseTheRace(owner)
		Expect(get(owner)).To(Succeed())
	})

	It("reuses a name", func() {
		owner, child := family("default", "reused")
		// Here the collector has to lose the race.
		Expect(testEnv.ControllerManager.PauseGC()).To(Succeed())
		Expect(c.Delete(ctx, owner)).To(Succeed())
		Expect(c.Create(ctx, configMap("default", "reused"))).To(Succeed())
		Expect(testEnv.ControllerManager.ResumeGC(ctx)).To(Succeed())
		Consistently(get).WithArguments(child).Within(time.Minute).ProbeEvery(0).Should(Succeed())
	})

	It("fails for a reason of its own", func() {
		Expect(get(configMap("default", "never-created"))).To(Succeed())
	})
})
