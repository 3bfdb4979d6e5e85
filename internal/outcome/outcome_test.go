package outcome

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var today = time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC)

func cart(name, content string) Object {
	return Object{Kind: schema.GroupKind{Kind: "Cart"}, Name: name, Created: true, Fields: FieldsOf([]byte(content))}
}

func ending(objects ...Object) Outcome {
	nodes := []corev1.Node{{ObjectMeta: metav1.ObjectMeta{Name: "node-1"}}, {ObjectMeta: metav1.ObjectMeta{Name: "node-12"}}}
	return Outcome{Masks: NewMasks("test-abcde", today, nodes), Objects: objects}
}

// compare returns how the last outcome differs from the others.
func compare(outcomes ...Outcome) string {
	last := len(outcomes) - 1
	var texts []string
	for _, d := range NormOf(outcomes[:last], outcomes[last:]).Compare(outcomes[last], &Secrets{}) {
		texts = append(texts, d.Text)
	}
	return strings.Join(texts, "\n")
}

func TestValuesAreCompared(t *testing.T) {
	for name, test := range map[string]struct{ first, second, got, want string }{
		"a change":          {`{"a":"x"}`, `{"a":"x"}`, `{"a":"y"}`, `Cart c: a is "y"; undisturbed, it is "x"`},
		"a new field":       {`{}`, `{}`, `{"a":1}`, `Cart c: a is 1; undisturbed, it is not set`},
		"noise":             {`{"a":"x"}`, `{"a":"y"}`, `{"a":"z"}`, ""},
		"missing noise":     {`{"a":"x"}`, `{"a":"y"}`, `{}`, `Cart c: a is not set; undisturbed, it is "x"`},
		"empty noise":       {`{"a":"x"}`, `{"a":"y"}`, `{"a":""}`, `Cart c: a is ""; undisturbed, it is "x"`},
		"optional noise":    {`{"a":"x"}`, `{}`, `{}`, ""},
		"more noise":        {`{"a":["x"]}`, `{"a":["y"]}`, `{"a":["v","w"]}`, `Cart c: a[] is "v", "w"; undisturbed, it is "x"`},
		"the same second":   {`{"a":"2026-03-01T12:00:00Z"}`, `{"a":"2026-03-01T12:00:00Z"}`, `{"a":"2026-03-01T12:00:01Z"}`, ""},
		"a chosen time":     {`{"a":"2030-01-01 00:00:00"}`, `{"a":"2030-01-01 00:00:00"}`, `{}`, `Cart c: a is not set; undisturbed, it is "2030-01-01 00:00:00"`},
		"another such time": {`{"a":"2030-01-01 00:00:00"}`, `{"a":"2030-01-01 00:00:00"}`, `{"a":"2031-01-01 00:00:00"}`, `Cart c: a is "2031-01-01 00:00:00"; undisturbed, it is "2030-01-01 00:00:00"`},
		"the same node":     {`{"a":"on node-1"}`, `{"a":"on node-1"}`, `{"a":"on node-12"}`, ""},
		"the same host":     {`{"a":["198.19.0.1","2001:2::c613:1"]}`, `{"a":["198.19.0.1","2001:2::c613:1"]}`, `{"a":["198.19.0.2","2001:2::c613:2"]}`, ""},
		"a cleared status":  {`{"status":{}}`, `{"status":{}}`, `{"status":{"error":"","list":[],"none":null}}`, ""},
		"an empty label":    {`{}`, `{}`, `{"labels":{"a/b":""}}`, `Cart c: labels["a/b"] is ""; undisturbed, it is not set`},
		"an item twice":     {`{"a":["x"]}`, `{"a":["x"]}`, `{"a":["x","x"]}`, `Cart c: a[] also has "x"`},
		"a file with noise": {`{"a":"key=1\nsize=1"}`, `{"a":"key=2\nsize=1"}`, `{"a":"key=3\nkey=4"}`, `Cart c: a is "key=3", "key=4"; undisturbed, it is "size=1"`},
		"a longer key":      {`{"a":"BEGIN\nx\nEND"}`, `{"a":"BEGIN\ny\nEND"}`, `{"a":"BEGIN\nv\nw\nEND"}`, ""},
		"a generated key":   {`{"a":{"x7k2p":1}}`, `{"a":{"q9z4b":1}}`, `{"a":{"m2m2m":2}}`, `Cart c: a.m2m2m is 2; undisturbed, it is 1`},
		"swapped conditions": {
			`{"c":[{"type":"A","ok":true},{"type":"B","ok":true}]}`, `{"c":[{"type":"A","ok":true},{"type":"B","ok":true}]}`,
			`{"c":[{"type":"B","ok":false},{"type":"A","ok":true}]}`, `Cart c: c[B].ok is false; undisturbed, it is true`,
		},
		"more writes": {
			`{"metadata":{"generation":1},"status":{"observedGeneration":1}}`, `{"metadata":{"generation":1},"status":{"observedGeneration":1}}`,
			`{"metadata":{"generation":2},"status":{"observedGeneration":2}}`, "",
		},
		"a status that is behind": {
			`{"metadata":{"generation":1},"status":{"observedGeneration":1}}`, `{"metadata":{"generation":2},"status":{"observedGeneration":2}}`,
			`{"metadata":{"generation":2},"status":{"observedGeneration":1}}`,
			"Cart c: status.observedGeneration is an earlier generation; undisturbed, it is the current generation",
		},
		"a copy that disagrees": {
			`{"a":"password1","b":"is password1"}`, `{"a":"password2","b":"is password2"}`, `{"a":"password3","b":"is password4"}`,
			"Cart c: b does not agree with Cart c: a; undisturbed, it does",
		},
		"clocks that agree by chance": {`{"a":1772366400,"b":1772366400}`, `{"a":1772366401,"b":1772366401}`, `{"a":1772366402,"b":1772366403}`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			if got := compare(ending(cart("c", test.first)), ending(cart("c", test.second)), ending(cart("c", test.got))); got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestObjectsAreCompared(t *testing.T) {
	named := func(names string) Outcome {
		var objects []Object
		for _, name := range strings.Fields(names) {
			object := cart(strings.TrimPrefix(name, "!"), "{}")
			object.Deleted = strings.HasPrefix(name, "!")
			objects = append(objects, object)
		}
		return ending(objects...)
	}
	for name, test := range map[string]struct{ first, second, got, want string }{
		"generated names":    {"job-x7k2p", "job-bcdfg", "job-9z9z9", ""},
		"a name of a second": {"at-1772366400", "at-1772366400", "at-1772366401", ""},
		"two of them":        {"job-x7k2p", "job-bcdfg", "job-9z9z9 job-8z8z8", "Cart job-* was created 2 times; undisturbed, it is created once"},
		"a replacement":      {"db", "db", "!db db", "Cart db was created 2 times and deleted once; undisturbed, it is created once"},
		"a missing ordinal":  {"db-0 db-1", "db-0 db-1", "db-0", "Cart db-1 is missing: it was never created; undisturbed, it is created once"},
		"a race in one run":  {"job-x7k2p job-2z2z2", "job-bcdfg", "job-9z9z9", ""},
		"a name that recurs": {"db-main", "db-spare", "db-main", ""},
	} {
		t.Run(name, func(t *testing.T) {
			if got := compare(named(test.first), named(test.second), named(test.got)); got != test.want {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
	if typical := NormOf([]Outcome{named("db-main"), named("db-spare"), named("db-main")}, nil).Typical; !slices.Equal(typical, []int{0, 2}) {
		t.Errorf("the runs %v are typical, want those that agree", typical)
	}
}

func TestAnOlderObjectCountsOnlyByItsChanges(t *testing.T) {
	older := func(after string) Outcome {
		return ending(Object{Kind: schema.GroupKind{Kind: "Cart"}, Name: "c", Fields: Changes(FieldsOf([]byte(`{"a":1,"b":1}`)), FieldsOf([]byte(after)))})
	}
	if got := compare(ending(), ending(), older(`{"a":1,"b":1}`)); got != "" {
		t.Errorf("an object that has not changed gives %q", got)
	}
	if got := compare(ending(), ending(), older(`{"a":1}`)); !strings.Contains(got, `b is "(removed)"`) {
		t.Errorf("a field that has gone gives %q", got)
	}
}

func TestIgnores(t *testing.T) {
	object := cart("c", `{"status":{"last":1,"lastError":1,"conditions":[{"type":"Ready","message":"m"}]},"labels":{"example.com/a":"x"}}`)
	const message, label = "status.conditions[Ready].message", `labels["example.com/a"]`
	for rule, want := range map[string]string{
		"Cart.status.last": "status.last", "\tCart.status.last\n": "status.last", "Other.status": "", "Cart.status.conditions[Other]": "",
		"Cart." + message: message, "Cart.status.conditions.message": message, "Cart.status.conditions[*].message": message, "Cart.status.conditions[0].message": message,
		"Cart." + label: label, "Cart.labels.example.com/a": label, "Cart.labels['example.com/a']": label, "Cart.labels": label,
	} {
		ignores, err := ParseIgnores([]string{rule})
		if err != nil {
			t.Fatal(err)
		}
		var dropped []string
		for _, field := range object.Fields {
			if !slices.Contains(ignores.Apply([]Object{object})[0].Fields, field) {
				dropped = append(dropped, field.Path)
			}
		}
		if got := strings.Join(dropped, " "); got != want {
			t.Errorf("%q drops %q, want %q", rule, got, want)
		}
	}
	for _, rule := range []string{"", ".status", "Cart.", "Cart..a", "Cart/c", "Cart.a[", "Cart.a, Cart.b"} {
		if _, err := ParseIgnores([]string{rule}); err == nil {
			t.Errorf("%q is accepted", rule)
		}
	}
}

func randomJSON(random *rand.Rand, depth int) string {
	keys := []string{"a", "status", "name", "type", "example.com/x", "x y", "é"}
	var parts []string
	switch choice := random.IntN(4); {
	case depth == 0 || choice == 0:
		return []string{`"x"`, `""`, `"a\nb"`, "1", "true", "null", `"[*]"`}[random.IntN(7)]
	case choice == 1:
		for range random.IntN(3) {
			parts = append(parts, randomJSON(random, depth-1))
		}
		return "[" + strings.Join(parts, ", ") + "]"
	default:
		for _, i := range random.Perm(len(keys))[:random.IntN(4)] {
			parts = append(parts, fmt.Sprintf("%q: %s", keys[i], randomJSON(random, depth-1)))
		}
		return "{" + strings.Join(parts, ", ") + "}"
	}
}

func TestEveryFieldCountsUnlessItsPrintedPathIsIgnored(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		object := cart("c", `{"spec":`+randomJSON(random, 4)+"}")
		if got := compare(ending(object), ending(object), ending(object)); got != "" {
			t.Fatalf("%v differs from itself: %s", object.Fields, got)
		}
		for i, field := range object.Fields {
			changed := object
			changed.Fields = slices.Delete(slices.Clone(object.Fields), i, i+1)
			if compare(ending(object), ending(object), ending(changed)) == "" {
				t.Fatalf("%v is the same without %v", object.Fields, field)
			}
			ignores, err := ParseIgnores([]string{"Cart." + field.Path})
			if err != nil || slices.Contains(ignores.Apply([]Object{object})[0].Fields, field) {
				t.Fatalf("%q is not ignored: %v", field.Path, err)
			}
		}
	}
}

func TestSecretsAreHidden(t *testing.T) {
	var secrets Secrets
	secrets.Note(&corev1.Secret{Data: map[string][]byte{"a": []byte("abc"), "b": []byte("open sesame")}, StringData: map[string]string{"c": "x\nopen sesame twice\n"}})
	for text, want := range map[string]string{
		"abc": hidden, "abcd": "abcd", "is open se...": "is " + hidden, "open seas": "open seas", "": "",
		"say open sesame twice": "say " + hidden, "is b3BlbiBzZXNhbWU=": "is " + hidden,
	} {
		if got := secrets.Hide(text); got != want {
			t.Errorf("%q becomes %q, want %q", text, got, want)
		}
	}
}
