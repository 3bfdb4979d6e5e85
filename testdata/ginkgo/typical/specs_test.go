package typical_test

import (
	"slices"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const finalizer = "example.com/snapshot"

func hold(object client.Object) {
	GinkgoHelper()
	Expect(c.Patch(ctx, object, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":["`+finalizer+`"]}}`)))).To(Succeed())
}

func create(s settings) client.Object {
	GinkgoHelper()
	db := database(s)
	db.SetNamespace(ns)
	db.SetName("pg")
	Expect(c.Create(ctx, db)).To(Succeed())
	return db
}

func get(object client.Object) error { return c.Get(ctx, client.ObjectKeyFromObject(object), object) }

// made waits for the operator to make an object.
func made[O client.Object](object O) O {
	GinkgoHelper()
	Eventually(get).WithArguments(object).Should(Succeed())
	return object
}

func gone(object client.Object) func() bool {
	return func() bool { return apierrors.IsNotFound(get(object)) }
}

// loseTheRace lets the garbage collector remove an object, or leave it to the test's finalizer, before the
// spec looks. In a real suite it does so only most of the time. This watches, so that it adds no read.
func loseTheRace(list client.ObjectList, provoke func()) {
	GinkgoHelper()
	watcher, err := client.NewWithWatch(cfg, client.Options{})
	Expect(err).NotTo(HaveOccurred())
	events, err := watcher.Watch(ctx, list, client.InNamespace(ns), &client.ListOptions{Raw: &metav1.ListOptions{ResourceVersion: "0"}})
	Expect(err).NotTo(HaveOccurred())
	defer events.Stop()
	provoke()
	Eventually(events.ResultChan()).WithPolling(time.Millisecond).Should(Receive(Satisfy(func(e watch.Event) bool {
		object, isObject := e.Object.(client.Object)
		return e.Type == watch.Deleted || isObject && object.GetDeletionTimestamp() != nil && slices.Contains(object.GetFinalizers(), finalizer)
	})))
}

func readyReplicas() (ready int32) {
	var sets appsv1.StatefulSetList
	Expect(c.List(ctx, &sets, client.InNamespace(ns))).To(Succeed())
	for _, set := range sets.Items {
		ready += set.Status.ReadyReplicas
	}
	return ready
}

// podHas waits until the database's pod has got as far as it will, so that a busy machine changes nothing.
func podHas(fact func(corev1.Pod) bool) {
	GinkgoHelper()
	pod := &corev1.Pod{ObjectMeta: named("pg-0")}
	Eventually(func() bool { return get(pod) == nil && fact(*pod) }).Should(BeTrue())
}

var _ = Describe("A spec that passes", func() {
	It("starts a database", func() {
		create(settings{"password": "pg-password"})
		Eventually(readyReplicas).Should(BeEquivalentTo(1))
	})

	It("sees the children go", func() {
		db := create(settings{"backup": "1"})
		made(&batchv1.Job{ObjectMeta: named("pg-backup")})
		Expect(c.Delete(ctx, db)).To(Succeed())
		Eventually(listOf).WithArguments("batch/v1", "Job").Should(BeEmpty())
		Consistently(listOf, timeout).WithArguments("batch/v1", "Job").Should(BeEmpty())
	})

	It("sees a child come back", func() {
		create(nil)
		config, account := made(&corev1.ConfigMap{ObjectMeta: named("pg-config")}), made(&corev1.ServiceAccount{ObjectMeta: named("pg-account")})
		Expect(c.Delete(ctx, config)).To(Succeed())
		old := account.UID
		Eventually(func() bool { return get(account) != nil || account.UID != old }).Should(BeTrue())
	})

	It("sees a new backup", func() {
		db := create(settings{"backup": "1"})
		job := made(&batchv1.Job{ObjectMeta: named("pg-backup")})
		annotate(db, "backup", "2")
		Eventually(func() bool { return get(job) == nil && job.Labels["backup"] == "2" }).Should(BeTrue())
	})

	It("has fixtures that it never reads", func() {
		for _, name := range []string{"a", "b", "c", "d", "e", "f", "g", "h"} {
			fixture := &corev1.Service{ObjectMeta: named("unread-" + name), Spec: corev1.ServiceSpec{ClusterIP: "None"}}
			fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: types.UID(name)}}
			Expect(c.Create(ctx, fixture)).To(Succeed())
		}
		Eventually(listOf).WithArguments("v1", "Service").Should(BeEmpty())
	})
})

var _ = Describe("A spec that fails", func() {
	It("strips finalizers in a poll", func() {
		db := create(settings{"backup": "1"})
		made(&batchv1.Job{ObjectMeta: named("pg-backup")})
		loseTheRace(&batchv1.JobList{}, func() { annotate(db, "backup", "2") })
		Eventually(func() (stripped int) {
			for _, job := range listOf("batch/v1", "Job") {
				if slices.Contains(job.Finalizers, metav1.FinalizerDeleteDependents) {
					Expect(c.Patch(ctx, &job, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`)))).To(Succeed())
					stripped++
				}
			}
			return stripped
		}, 2*timeout).Should(Equal(1))
	})

	It("polls for a deletion timestamp", func() {
		db := create(nil)
		made(&corev1.ConfigMap{ObjectMeta: named("pg-config")})
		loseTheRace(&corev1.ConfigMapList{}, func() { Expect(c.Delete(ctx, db)).To(Succeed()) })
		Eventually(listOf, timeout).WithArguments("v1", "ConfigMap").Should(ContainElement(HaveField("DeletionTimestamp", Not(BeNil()))))
	})

	It("updates a collected claim", func() {
		db := create(settings{"archive": "default"})
		archive := made(&corev1.PersistentVolumeClaim{ObjectMeta: named("pg-archive")})
		hold(archive)
		loseTheRace(&corev1.PersistentVolumeClaimList{}, func() { Expect(c.Delete(ctx, db)).To(Succeed()) })
		archive.Finalizers = nil
		Expect(c.Update(ctx, archive)).To(Succeed())
	})

	It("deletes a dependent by hand", func() {
		db := create(settings{"backup": "1"})
		job := made(&batchv1.Job{ObjectMeta: named("pg-backup")})
		loseTheRace(&batchv1.JobList{}, func() { Expect(c.Delete(ctx, db)).To(Succeed()) })
		Expect(c.Delete(ctx, job)).To(Succeed())
	})

	It("invents an owner", func() {
		fixture := &corev1.LimitRange{ObjectMeta: named("fixture")}
		fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: "1234"}}
		loseTheRace(&corev1.LimitRangeList{}, func() { Expect(c.Create(ctx, fixture)).To(Succeed()) })
		Expect(get(fixture)).To(Succeed())
	})

	It("misspells a secret", func() {
		create(settings{"password": "pg-pasword"})
		podHas(func(pod corev1.Pod) bool { return len(pod.Status.ContainerStatuses) > 0 })
		Eventually(readyReplicas, timeout).Should(BeEquivalentTo(1))
	})

	It("names no node", func() {
		create(settings{"password": "pg-password", "node": "nowhere"})
		podHas(func(pod corev1.Pod) bool { return len(pod.Status.Conditions) > 0 })
		Eventually(readyReplicas, 2*timeout).Should(BeEquivalentTo(1))
	})

	It("takes its node down", func() {
		create(settings{"password": "pg-password", "node": spareNode})
		Eventually(readyReplicas).Should(BeEquivalentTo(1))
		annotate(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: spareNode}}, "kcmenv/node-state", "NotReady")
		Eventually(readyReplicas).Should(BeZero())
		Eventually(readyReplicas, timeout).Should(BeEquivalentTo(1))
	})

	It("waits for a job to complete", func() {
		create(settings{"backup": "1"})
		job := &batchv1.Job{ObjectMeta: named("pg-backup")}
		Eventually(func() bool { return get(job) == nil && job.Status.Ready != nil && *job.Status.Ready > 0 }).Should(BeTrue())
		Eventually(func() bool { return get(job) == nil && job.Status.Succeeded > 0 }, timeout).Should(BeTrue())
	})

	It("has no storage class", func() {
		archive := &corev1.PersistentVolumeClaim{ObjectMeta: named("archive"), Spec: claim("glacier")}
		Expect(c.Create(ctx, archive)).To(Succeed())
		Expect(get(archive)).To(Succeed())
		Expect(archive.Status.Phase).To(Equal(corev1.ClaimBound))
	})

	It("has a finalizer that nobody removes", func() {
		db := create(nil)
		hold(db)
		Expect(c.Delete(ctx, db)).To(Succeed())
		Eventually(gone(db), timeout).Should(BeTrue())
	})

	It("is in a hurry for its namespace", func() {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ns}}
		Expect(c.Delete(ctx, namespace)).To(Succeed())
		Eventually(gone(namespace), timeout).Should(BeTrue())
	})

	It("has a long list of bad parameters", func() {
		db := create(settings{"parameters": "max_conns,"})
		Eventually(listOf).WithArguments("v1", "Event").ShouldNot(BeEmpty())
		Eventually(func() bool { return get(db) == nil && db.GetGeneration() > 1 }, timeout).Should(BeTrue())
	})

	It("lacks a grant", func() {
		limited := rest.CopyConfig(cfg)
		limited.Impersonate.UserName = "auditor"
		auditor, err := client.New(limited, client.Options{})
		Expect(err).NotTo(HaveOccurred())
		Expect(auditor.List(ctx, &corev1.SecretList{}, client.InNamespace(ns))).To(Succeed())
	})
})
