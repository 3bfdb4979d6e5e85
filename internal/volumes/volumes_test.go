package volumes_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

var states = []volumes.State{volumes.Ready, volumes.Pending, volumes.ProvisioningFailed, volumes.Resizing, volumes.FileSystemResizePending, volumes.ResizeFailed}

func boundClaim(name string) *corev1.PersistentVolumeClaim {
	claim := kit.Claim("shop", name)
	claim.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimBound, Capacity: claim.Spec.Resources.Requests.DeepCopy()}
	return claim
}

func TestParseState(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		want, typed := states[random.IntN(len(states))], ""
		for _, letter := range want {
			typed += []string{strings.ToLower(string(letter)), strings.ToUpper(string(letter)), " " + string(letter)}[random.IntN(3)]
		}
		if got, err := volumes.ParseState(typed + "\r\n"); got != want || err != nil {
			t.Fatalf("%q: got %q, %v", typed, got, err)
		}
	}
	_, err := volumes.ParseState("Bound")
	kit.WantError(t, err, `"Bound" is not a volume state`, "ResizeFailed")
}

func TestWhereAVolumeLies(t *testing.T) {
	zones := []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: corev1.LabelTopologyZone, Values: []string{"a", "b"}}}}}
	inB := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{corev1.LabelTopologyZone: "b"}}}
	for _, test := range []struct {
		claim   string
		mode    corev1.PersistentVolumeAccessMode
		allowed []corev1.TopologySelectorTerm
		node    *corev1.Node
		want    string
	}{
		{"db-0", corev1.ReadWriteOnce, nil, nil, ""},
		{"db-0", corev1.ReadWriteOnce, nil, inB, "[b]"},
		{"db-0", corev1.ReadWriteOnce, nil, &corev1.Node{}, ""},
		{"db-0", corev1.ReadWriteOnce, zones, inB, "[b]"},
		{"db-0", corev1.ReadWriteOnce, zones, nil, "[a]"},
		{"db-1", corev1.ReadWriteOnce, zones, nil, "[b]"},
		{"db-0", corev1.ReadWriteMany, zones, inB, "[a b]"},
		{"db-0", corev1.ReadWriteMany, append(zones, zones...), nil, "[a b][a b]"},
		{"db-0", corev1.ReadWriteMany, nil, inB, ""},
	} {
		claim, got := boundClaim(test.claim), ""
		claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{test.mode}
		if affinity := volumes.New(claim, &storagev1.StorageClass{AllowedTopologies: test.allowed}, test.node).Spec.NodeAffinity; affinity != nil {
			for _, term := range affinity.Required.NodeSelectorTerms {
				got += fmt.Sprint(term.MatchExpressions[0].Values)
			}
		}
		if got != test.want {
			t.Errorf("%+v: got %q", test, got)
		}
	}
}

func TestCheckClone(t *testing.T) {
	kit.Must(t, volumes.CheckClone(boundClaim("clone"), boundClaim("source")))
	for want, change := range map[string]func(*corev1.PersistentVolumeClaim){
		"status of Bound": func(source *corev1.PersistentVolumeClaim) { source.Status.Phase = corev1.ClaimPending },
		"being deleted":   func(source *corev1.PersistentVolumeClaim) { source.DeletionTimestamp = &metav1.Time{} },
		"source is 2Gi": func(source *corev1.PersistentVolumeClaim) {
			source.Spec.Resources.Requests["storage"] = resource.MustParse("2Gi")
		},
		"same volume mode": func(source *corev1.PersistentVolumeClaim) {
			source.Spec.VolumeMode = ptr.To(corev1.PersistentVolumeBlock)
		},
	} {
		source := boundClaim("source")
		change(source)
		kit.WantError(t, volumes.CheckClone(boundClaim("clone"), source), want)
	}
}

// Before Kubernetes 1.32, the API server drops the fields that tell a claim's stage.
func TestGrowthComesToRestAndEndsOnlyIfNothingHoldsIt(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for round := range 500 {
		old, block := round%2 == 0, round%5 == 0
		claim := boundClaim("data")
		claim.Status.Conditions = []corev1.PersistentVolumeClaimCondition{{Type: "Unused"}}
		if block {
			claim.Spec.VolumeMode = ptr.To(corev1.PersistentVolumeBlock)
		}
		c := volumes.Change{Claim: claim, Volume: volumes.New(claim, &storagev1.StorageClass{}, nil)}
		for step := range 6 {
			if random.IntN(2) == 0 {
				claim.Spec.Resources.Requests["storage"] = resource.MustParse(fmt.Sprint(step+2, "Gi"))
			}
			c.State, c.Offline = states[random.IntN(len(states))], random.IntN(4) == 0
			grew := volumes.Growing(claim)
			for steps := 0; ; steps++ {
				before, volume := claim.DeepCopy(), c.Volume.DeepCopy()
				if c.Grow(); old {
					claim.Status.AllocatedResources, claim.Status.AllocatedResourceStatuses = nil, nil
				}
				if equality.Semantic.DeepEqual(before, claim) && equality.Semantic.DeepEqual(volume, c.Volume) {
					break
				} else if steps > 5 {
					t.Fatalf("round %d: it goes on changing: %+v", round, claim.Status)
				}
			}
			held := c.State == volumes.Resizing || c.State == volumes.ResizeFailed || !block && (c.Offline || c.State == volumes.FileSystemResizePending)
			if growing := volumes.Growing(claim); growing != (grew && held) || growing != (len(claim.Status.Conditions) > 1) || claim.Status.Conditions[0].Type != "Unused" {
				t.Fatalf("round %d, in the state %s: got %+v", round, c.State, claim.Status)
			}
		}
	}
}
