package interrupted_test

import (
	"crypto/rand"
	"fmt"
	"strconv"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

var ownBugs = []bug{
	{
		name: "trusts its cache that there is no Job yet", reconcile: oneJob,
		want: []string{"creates Job backup-*, and its next reconcile reads a stale cache", "Job backup-* was created", "undisturbed, it is created once", "follows from its owner"},
	},
	{
		name: "recreates a child that only its cache lacks", reconcile: replaceLostJob,
		want: []string{"creates Job backup-*, and its next reconcile reads a stale cache", "Job backup-* was created"},
	},
	{
		name: "remembers a write before it has succeeded", reconcile: rememberWork,
		want: []string{"If the operator creates ConfigMap db, and the API server refuses that with an error", "ConfigMap db is missing"},
	},
	{
		name: "drops a conflict and does not hear the event", reconcile: dropConflict, subject: subject{deaf: true}, hears: true,
		want: []string{"1 of 5 cases", "refuses that with a conflict", "status.phase is not set"},
	},
	{
		name: "lets go of its finalizer before it cleans up", reconcile: releaseEarly, subject: subject{scenario: deleting},
		want: []string{"(metadata.finalizers[]) in step 2, and then crashes", "ClusterRole widget-reader should not exist"},
	},
	{
		name: "cannot finalize twice", reconcile: finalizeOnce, subject: subject{scenario: deleting},
		want: []string{"deletes ConfigMap db in step 2, and then crashes", "the operator does not settle", `configmaps "db" not found`},
	},
	{
		name: "generates its password again", reconcile: sharePassword,
		want: []string{"creates Secret server, and then crashes", "Secret client: data.url does not agree with Secret server: data.password"},
	},
	{
		name: "counts a change twice", reconcile: countResizes, subject: subject{scenario: resizing("1", "2")},
		want: []string{`Widget db: status.resizes is 3; undisturbed, it is 2`},
	},
	{
		name: "orders a second machine", reconcile: orderMachine, subject: subject{scenario: wantOneMachine},
		want: []string{"3 of 5 cases", "refuses that with an error", "an assertion of the scenario's fails", "there are 2 machines"},
	},
	{
		name: "drops the error of its last status", reconcile: reportReplicas, subject: subject{nodes: true},
		want: []string{"KCM_INTERRUPT=error:step1:patch:widgets.test.example.com/status:db\n", "undisturbed, it is 3"},
	},
}

func (p *pass) jobs(reader client.Reader) ([]batchv1.Job, error) {
	var jobs batchv1.JobList
	err := reader.List(p.ctx, &jobs, client.InNamespace(p.ns))
	return jobs.Items, err
}

func (p *pass) backup() *batchv1.Job {
	job := kit.Job(p.ns, "backup")
	job.Name, job.GenerateName = "", "backup-"
	return job
}

func oneJob(p *pass, fixed bool) error {
	if fixed {
		return p.ensure(kit.Job(p.ns, "backup-"+string(p.widget.GetUID())[:8]))
	}
	if jobs, err := p.jobs(p.Client); err != nil || len(jobs) > 0 {
		return err
	}
	return p.add(p.backup())
}

// replaceLostJob is safe while its whole cache is stale, since it asks the API server if the status names no Job.
func replaceLostJob(p *pass, fixed bool) error {
	reader := p.live
	if p.status("job") != "" && !fixed {
		reader = p.Client
	}
	jobs, err := p.jobs(reader)
	if err != nil {
		return err
	}
	if len(jobs) > 0 {
		return p.setStatus("job", jobs[0].Name)
	}
	job := p.backup()
	return inTurn(func() error { return p.add(job) }, func() error { return p.setStatus("job", job.Name) })
}

func rememberWork(p *pass, fixed bool) error {
	if p.memory["db"] {
		return nil
	}
	err := p.ensure(p.configMap("db"))
	p.memory["db"] = err == nil || !fixed
	return err
}

func dropConflict(p *pass, _ bool) error {
	if err := p.setStatus("phase", "Running"); !apierrors.IsConflict(err) {
		return err
	}
	return nil
}

// finalizing runs an operator that has one object to clean up.
func (p *pass) finalizing(object client.Object, finalize func(release func() error) error) error {
	if p.widget.GetDeletionTimestamp() != nil {
		return finalize(func() error {
			controllerutil.RemoveFinalizer(p.widget, kit.Finalizer)
			return client.IgnoreNotFound(p.Update(p.ctx, p.widget))
		})
	}
	if controllerutil.AddFinalizer(p.widget, kit.Finalizer) {
		return p.Update(p.ctx, p.widget)
	}
	return client.IgnoreAlreadyExists(p.Create(p.ctx, object))
}

func readerRole() *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{ObjectMeta: kit.Meta("", "widget-reader")}
}

func releaseEarly(p *pass, fixed bool) error {
	cleanUp := func() error { return client.IgnoreNotFound(p.Delete(p.ctx, readerRole())) }
	return p.finalizing(readerRole(), func(release func() error) error {
		if fixed {
			return inTurn(cleanUp, release)
		}
		return inTurn(release, cleanUp)
	})
}

func finalizeOnce(p *pass, fixed bool) error {
	return p.finalizing(p.configMap("db"), func(release func() error) error {
		if err := p.Delete(p.ctx, p.configMap("db")); err != nil && (!fixed || !apierrors.IsNotFound(err)) {
			return err
		}
		return release()
	})
}

func sharePassword(p *pass, fixed bool) error {
	password, server, user := rand.Text(), p.secret("server"), p.secret("client")
	server.Data = map[string][]byte{"password": []byte(password)}
	if err := p.ensure(server); err != nil {
		return err
	}
	if fixed {
		password = string(server.Data["password"])
	}
	user.Data = map[string][]byte{"url": []byte("postgres://app:" + password + "@db")}
	return p.ensure(user)
}

func countResizes(p *pass, fixed bool) error {
	if p.status("size") == p.size() {
		return nil
	}
	resizes, _ := strconv.Atoi(p.status("resizes"))
	if err := unstructured.SetNestedField(p.widget.Object, fmt.Sprint(resizes+1), "status", "resizes"); err != nil {
		return err
	}
	if !fixed {
		if err := p.Status().Update(p.ctx, p.widget); err != nil {
			return err
		}
	}
	return p.setStatus("size", p.size())
}

func orderMachine(p *pass, fixed bool) error {
	if p.status("machine") != "" {
		return nil
	}
	machine := rand.Text()
	if fixed {
		machine = string(p.widget.GetUID())
	}
	p.cloud.Store(machine, true)
	return p.setStatus("machine", machine)
}

func (p *play) machines() (count int) {
	for range p.cloud.Range {
		count++
	}
	return count
}

func wantOneMachine(p *play) {
	p.cloud.Clear()
	p.create("")
	if p.machines() != 1 {
		p.t.Fatalf("there are %d machines", p.machines())
	}
}

// reportReplicas writes its status two, three or more times, depending on how far behind it is.
func reportReplicas(p *pass, fixed bool) error {
	web := kit.Deployment(p.ns, "web", 3)
	web.Spec.Template.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "NAMESPACE", Value: p.ns}}
	if err := p.ensure(web); err != nil {
		return err
	}
	patch := fmt.Appendf(nil, `{"status":{"ready":%d}}`, web.Status.ReadyReplicas)
	// Without this, any later event of the Deployment's would repair the status by chance.
	if !fixed && p.memory[string(patch)] {
		return nil
	}
	p.memory[string(patch)] = true
	if err := p.Status().Patch(p.ctx, p.widget, client.RawPatch(client.Merge.Type(), patch)); fixed {
		return err
	}
	return nil
}
