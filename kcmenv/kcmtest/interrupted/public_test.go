package interrupted_test

import (
	"fmt"
	"strconv"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// publicBugs imitate the mistakes in public reports, and share no code with those operators.
var publicBugs = []bug{
	{
		name: "deletes the StatefulSet before it grows the claims", reconcile: growClaims, // rabbitmq/cluster-operator
		subject: subject{nodes: true, scenario: resizing("1Gi", "2Gi")},
		want: []string{
			"deletes StatefulSet db in step 2, and then crashes",
			`PersistentVolumeClaim data-db-0: spec.resources.requests.storage is "1Gi"; undisturbed, it is "2Gi"`,
		},
	},
	{
		name: "notes a restart only after the configuration", reconcile: restartForConfig, // konpyutaika/nifikop
		subject: subject{scenario: resizing("1", "2")},
		want:    []string{"updates ConfigMap db (data.size) in step 2, and then crashes", "Pod db was created once; undisturbed, it is created 2 times and deleted once"},
	},
	{
		name: "sets the status only where it creates the child", reconcile: statusOnCreate, // konpyutaika/nifikop
		want: []string{"creates ConfigMap db, and then crashes", `Widget db: status.phase is not set; undisturbed, it is "Running"`},
	},
	{
		name: "scales down before it saves its phase", reconcile: scaleDown, // Orange-OpenSource/casskop
		subject: subject{scenario: resizing("2", "1")},
		want:    []string{"updates StatefulSet db (spec.replicas) in step 2, and then crashes", "PersistentVolumeClaim data-1 should not exist"},
	},
	{
		name: "checks for only the first of two Secrets", reconcile: twoSecrets, // Percona's operator for XtraDB Cluster
		want: []string{
			"If the operator creates Secret db-ssl, and then crashes:", "Secret db-ssl-internal is missing",
			"the test creates Widget db", "the operator creates Secret db-ssl   <-- the fault", "The usual cause: the next reconcile takes this write",
			"KCM_INTERRUPT=crash:step1:create:secrets:db-ssl\n", "It ends the same way if:", "KCM_INTERRUPT=error:step1:create:secrets:db-ssl-internal\n",
		},
	},
	{
		name: "copies a resource version into the status", reconcile: noteVersion, // Altinity/clickhouse-operator
		want: []string{"In a run with no fault at all", "hot loop", "status.version"},
	},
	{
		name: "sets a new transition time in each reconcile", reconcile: noteTransition, // syntasso/kratix
		want: []string{"In a run with no fault at all", "hot loop", "status.lastTransitionTime"},
	},
}

func growClaims(p *pass, fixed bool) error {
	size, set := resource.MustParse(p.size()), kit.StatefulSet(p.ns, "db", 1)
	set.Spec.VolumeClaimTemplates[0].Spec.Resources.Requests[corev1.ResourceStorage] = size
	if err := p.ensure(set); err != nil || set.DeletionTimestamp != nil || set.Spec.VolumeClaimTemplates[0].Spec.Resources.Requests.Storage().Equal(size) {
		return err
	}
	replace := func() error { return p.removeExactly(set, client.PropagationPolicy(metav1.DeletePropagationOrphan)) }
	grow := func() error {
		patch := fmt.Appendf(nil, `{"spec":{"resources":{"requests":{"storage":%q}}}}`, p.size())
		return p.Patch(p.ctx, kit.Claim(p.ns, "data-db-0"), client.RawPatch(client.Merge.Type(), patch))
	}
	if fixed {
		return inTurn(grow, replace)
	}
	return inTurn(replace, grow)
}

func restartForConfig(p *pass, fixed bool) error {
	config, pod := p.configMap("db"), kit.Pod(p.ns, "db")
	done, err := controllerutil.CreateOrUpdate(p.ctx, p.Client, config, func() error {
		config.Data = map[string]string{"size": p.size()}
		return controllerutil.SetControllerReference(p.widget, config, p.Scheme())
	})
	if err != nil {
		return err
	}
	if fixed {
		pod.Annotations = map[string]string{"size": p.size()}
		if err := p.ensure(pod); err != nil || pod.Annotations["size"] == p.size() {
			return err
		}
		return p.removeExactly(pod)
	}
	if done == controllerutil.OperationResultUpdated {
		return p.setStatus("restart", "due")
	}
	if p.status("restart") == "due" && p.has(pod) {
		return inTurn(func() error { return p.setStatus("restart", "") }, func() error { return p.removeExactly(pod) })
	}
	return p.ensure(pod)
}

func statusOnCreate(p *pass, fixed bool) error {
	if p.has(p.configMap("db")) && !fixed {
		return nil
	}
	return inTurn(func() error { return p.ensure(p.configMap("db")) }, func() error { return p.setStatus("phase", "Running") })
}

func scaleDown(p *pass, fixed bool) error {
	size, _ := strconv.Atoi(p.size())
	set := kit.StatefulSet(p.ns, "db", int32(size))
	for i := range size {
		if err := p.ensure(kit.Claim(p.ns, fmt.Sprint("data-", i))); err != nil {
			return err
		}
	}
	if err := p.ensure(set); err != nil {
		return err
	}
	shrink := func() error { return p.Update(p.ctx, withReplicas(set, size)) }
	savePhase := func() error { return p.setStatus("phase", "ScalingDown") }
	switch {
	case int(*set.Spec.Replicas) > size && fixed:
		return inTurn(savePhase, shrink)
	case int(*set.Spec.Replicas) > size:
		return inTurn(shrink, savePhase)
	case p.status("phase") == "ScalingDown":
		if err := p.Delete(p.ctx, kit.Claim(p.ns, fmt.Sprint("data-", size))); client.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return p.setStatus("phase", "Running")
}

func withReplicas(set *appsv1.StatefulSet, replicas int) *appsv1.StatefulSet {
	*set.Spec.Replicas = int32(replicas)
	return set
}

func twoSecrets(p *pass, fixed bool) error {
	if p.has(p.secret("db-ssl")) && !fixed {
		return nil
	}
	return p.ensure(p.secret("db-ssl"), p.secret("db-ssl-internal"))
}

func noteVersion(p *pass, fixed bool) error {
	if fixed {
		return p.setStatus("version", fmt.Sprint(p.widget.GetGeneration()))
	}
	return p.setStatus("version", p.widget.GetResourceVersion())
}

// noteTransition probes for a second. A condition's time has whole seconds, so the loop of a quicker operator ends by itself.
func noteTransition(p *pass, fixed bool) error {
	if fixed && p.status("lastTransitionTime") != "" {
		return nil
	}
	time.Sleep(time.Second)
	return p.setStatus("lastTransitionTime", time.Now().UTC().Format(time.RFC3339))
}
