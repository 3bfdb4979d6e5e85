package interrupt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
	"github.com/kcmenv/envtest-kcm/internal/settle"
)

// A result is how a run has gone.
type result struct {
	outcome.Outcome
	writes []write
	// placed is set if the operator has met the fault.
	placed bool
	// trouble is nil if the scenario has passed, and the operator has settled.
	trouble *trouble
	// steps is the step that the scenario got to.
	steps int
	// slowest is the time of the longest reconcile, and took that of the whole run.
	slowest, took time.Duration
}

// A trouble is what has kept a run from coming to a good end.
type trouble struct {
	text string
	// ofOperator is set unless it is the scenario that has failed. soft is set if that has gone on afterwards.
	ofOperator, soft bool
}

// A run is one play of the scenario, on managers that have just started, and in a new namespace.
type run struct {
	*search
	namespace string
	masks     outcome.Masks
	// target is nil for an undisturbed run.
	target   *target
	operator *operator.Operator
	client   *kube.Client
	journal  *journal

	// playing ends with the scenario, and bounds the goroutines in background.
	playing    context.Context //nolint:containedctx // Requests and waits that the scenario makes bring none of ours.
	background sync.WaitGroup
	// serving is locked during a restart, so that the scenario does not find the webhooks down.
	serving sync.RWMutex
	// settling is held during a wait, since two at once would keep the cluster awake for each other.
	settling sync.Mutex

	mu sync.Mutex
	// Nothing is recorded until begun is set. goroutine is the scenario's.
	begun     bool
	goroutine string
	step      int
	writes    []write
	// claimed is set while a write is meeting the fault, and from then on. repaired is set once the timers have had their chance.
	claimed, placed, repaired bool
	trouble                   *trouble
	// others holds the objects that other tests have written meanwhile.
	others sets.Set[types.NamespacedName]
	// guarded holds the objects that the operator may no longer write.
	guarded sets.Set[audit.Ref]
}

func newRun(s *search, namespace string, aim *target) *run {
	subject := s.subject()
	return &run{
		search: s, namespace: namespace, masks: outcome.NewMasks(namespace, time.Now(), s.nodes), target: aim,
		operator: subject.Operator, client: subject.Client, journal: newJournal(subject.Client, namespace),
		step: 1, others: sets.New[types.NamespacedName](), guarded: sets.New[audit.Ref](),
	}
}

func (r *run) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

// perform has the cluster to itself as far as other runs go. At the same time, they would crash each
// other's managers, and take longer to settle than one after another.
func (r *run) perform(ctx context.Context) (*result, error) {
	detach, err := r.operator.Attach(ctx, r)
	if err != nil {
		return nil, err
	}
	defer detach()
	began := time.Now()
	if err := r.restartAll(ctx); err != nil {
		return nil, err
	}
	// An operator may act on the namespace itself.
	r.locked(func() { r.begun = true })
	playing, end := context.WithCancel(ctx)
	defer end()
	r.playing = playing
	if _, err := r.Cluster.CreateNamespace(ctx, r.Test, r.namespace); err != nil {
		return nil, fmt.Errorf("create a namespace: %w", err)
	}
	defer r.Cluster.Namespaces().End(r.namespace)
	defer r.operator.Forget(r.namespace)

	refusals := r.operator.Refusals()
	steps := r.play()
	end()
	r.background.Wait()
	ended, err := r.result(ctx, steps)
	r.operator.LiftAll(r.Test, refusals...)
	if failure := r.tidy(ctx); failure != nil {
		err = errors.Join(err, fmt.Errorf("clean up after a run: %w", failure))
	}
	if ended != nil {
		ended.took = time.Since(began)
	}
	return ended, err
}

// play returns the step that the scenario has got to.
func (r *run) play() (steps int) {
	r.proceed(settle.Subject.Drain)
	if !r.operatorFailed() {
		r.playScenario()
	}
	r.proceed(settle.Subject.Settle)
	r.locked(func() { steps, r.step = r.step, timerStep })
	// Every run gets this, so that the timers take all of them equally far.
	r.proceed(r.fireTimers)
	r.locked(func() { r.step = afterwards })
	return steps
}

// proceed waits, unless the operator has failed already.
func (r *run) proceed(wait Wait) {
	if !r.operatorFailed() {
		r.failOperator(r.await(wait))
	}
}

func (r *run) result(ctx context.Context, steps int) (*result, error) {
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}

	r.operator.CatchUp()
	belated := r.journal.belated()
	objects, err := r.journal.objects(ctx, r.masks, belated)
	if err := errors.Join(err, r.noteSecrets(ctx, r.namespace)); err != nil {
		return nil, err
	}
	ended := &result{Outcome: outcome.Outcome{Masks: r.masks, Objects: r.ignores.Apply(objects)}, steps: steps}
	r.locked(func() { ended.writes, ended.placed, ended.trouble = slices.Clone(r.writes), r.placed, r.trouble })
	ended.writes = slices.DeleteFunc(ended.writes, func(w write) bool { return belated.Has(w.created) && !w.faulted })
	for _, m := range r.operator.Managers(r.Test) {
		ended.slowest = max(ended.slowest, m.Slowest())
	}
	return ended, nil
}

// restartAll gives the operator an empty memory. It crashes the managers first, since an earlier fault may have left them with errors.
func (j Job) restartAll(ctx context.Context) error {
	managers := j.subject().Operator.Managers(j.Test)
	if len(managers) == 0 {
		return errNoManager
	}
	for _, m := range managers {
		m.Crash()
		if err := m.Restart(); err != nil {
			return fmt.Errorf("restart the operator: %w", err)
		}
	}
	if err := settleWithin(ctx, j.subject(), settle.Subject.Drain); err != nil {
		return fmt.Errorf("after a restart, %w", err)
	}
	return nil
}

// fail notes a trouble, unless there has been one before.
func (r *run) fail(t *trouble) { r.locked(func() { r.trouble = cmp.Or(r.trouble, t) }) }

// failOperator notes an error of the operator's, which may be nil.
func (r *run) failOperator(err error) {
	if err != nil {
		r.fail(&trouble{text: err.Error(), ofOperator: true})
	}
}

func (r *run) operatorFailed() (failed bool) {
	r.locked(func() { failed = r.trouble != nil && r.trouble.ofOperator })
	return failed
}
