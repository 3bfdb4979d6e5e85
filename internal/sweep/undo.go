package sweep

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
)

// fields is a JSON object, as package unstructured has it.
type fields = map[string]any

// undo returns an object as it is now, but with what tests have changed as it was. What the
// control plane has changed stays.
func undo(was, now *unstructured.Unstructured) *unstructured.Unstructured {
	// The rest of the metadata is the API server's.
	target := was.DeepCopy()
	target.Object["metadata"] = now.DeepCopy().Object["metadata"]
	for _, key := range []string{"labels", "annotations", "finalizers", "ownerReferences"} {
		unstructured.RemoveNestedField(target.Object, "metadata", key)
		if value, had, _ := unstructured.NestedFieldNoCopy(was.Object, "metadata", key); had {
			_ = unstructured.SetNestedField(target.Object, value, "metadata", key) // metadata is a map.
		}
	}
	return &unstructured.Unstructured{Object: undoFields(target.Object, now.DeepCopy().Object, ownershipOf(was, now))}
}

func undoFields(was, now fields, owned ownership) fields {
	result := fields{}
	maps.Copy(result, now)
	for key := range sets.KeySet(was).Union(sets.KeySet(now)) {
		before, had := was[key]
		after, has := now[key]
		beforeFields, wasObject := before.(fields)
		afterFields, isObject := after.(fields)
		switch at := owned.field(key); {
		case had == has && reflect.DeepEqual(before, after):
		case (wasObject || !had) && (isObject || !has) && len(beforeFields)+len(afterFields) > 0:
			inner := undoFields(beforeFields, afterFields, at)
			result[key] = inner
			if len(inner) == 0 && had != has {
				delete(result, key)
			}
		case !at.changedByTest(has):
		case had:
			result[key] = before
		default:
			delete(result, key)
		}
	}
	return result
}

// ownership says who owns one field, according to the managed fields of an object's two versions.
type ownership struct {
	controlPlane, others fieldSets
	// These are from the earlier version.
	controllersBefore, othersBefore fieldSets
	// tested is set if anyone but the control plane seems to have written the object in between.
	tested bool
}

func ownershipOf(was, now *unstructured.Unstructured) ownership {
	owned := ownership{
		controlPlane: fieldSetsOf(now, byControlPlane), others: fieldSetsOf(now, byOthers),
		controllersBefore: fieldSetsOf(was, byController), othersBefore: fieldSetsOf(was, byOthers),
	}
	owned.tested = len(now.GetManagedFields()) == 0 || !reflect.DeepEqual(owned.others, owned.othersBefore)
	return owned
}

func (o ownership) field(key string) ownership {
	whole := !slices.ContainsFunc(slices.Concat(o.controlPlane, o.others), func(set fieldSet) bool { return len(set.members) > 0 })
	o.controlPlane, o.others = o.controlPlane.field(key, whole), o.others.field(key, whole)
	o.controllersBefore, o.othersBefore = o.controllersBefore.field(key, whole), o.othersBefore.field(key, whole)
	return o
}

// changedByTest says who is behind a change to the field. exists is false if it has been removed.
func (o ownership) changedByTest(exists bool) bool {
	switch {
	// A removal leaves no trace. A controller would put its own field back if it wanted it.
	case !exists:
		return len(o.controllersBefore) == 0
	// They share a list, such as a pod's conditions.
	case len(o.others) > 0 && len(o.controlPlane) > 0:
		return !reflect.DeepEqual(o.others, o.othersBefore)
	case len(o.others) > 0, len(o.controlPlane) > 0:
		return len(o.others) > 0
	// Nobody owns what admission sets, or a pod's node.
	default:
		return o.tested && len(o.controllersBefore) == 0
	}
}

// fieldSets has, for each of some writers, the part of a field that the writer owns.
type fieldSets []fieldSet

type fieldSet struct {
	// writer tells one write from another that set the same fields.
	writer  string
	members fields
}

func fieldSetsOf(object *unstructured.Unstructured, by func(metav1.ManagedFieldsEntry) bool) (owned fieldSets) {
	for _, writer := range object.GetManagedFields() {
		var set fields
		if by(writer) && writer.FieldsV1 != nil && json.Unmarshal(writer.FieldsV1.Raw, &set) == nil && len(set) > 0 {
			owned = append(owned, fieldSet{writer: fmt.Sprint(writer.Manager, writer.Time), members: set})
		}
	}
	return owned
}

// field returns the sets for one member. A set with no members stands for a value that is owned
// whole, unless someone owns a part of it: it is then what remains of a map that has lost its keys.
func (s fieldSets) field(key string, whole bool) (below fieldSets) {
	for _, set := range s {
		if member, owned := set.members["f:"+key].(fields); owned || whole && len(set.members) == 0 {
			below = append(below, fieldSet{writer: set.writer, members: member})
		}
	}
	return below
}

// mapStrings replaces each string below a JSON value. It leaves out the members of an
// object for which replace reports false.
func mapStrings(value any, replace func(string) (string, bool)) (any, bool) {
	switch typed := value.(type) {
	case string:
		return replace(typed)
	case []any:
		items := slices.Clone(typed)
		for i, item := range items {
			if replaced, keep := mapStrings(item, replace); keep {
				items[i] = replaced
			}
		}
		return items, true
	case fields:
		members := fields{}
		for key, member := range typed {
			if replaced, keep := mapStrings(member, replace); keep {
				members[key] = replaced
			}
		}
		return members, true
	default:
		return value, true
	}
}
