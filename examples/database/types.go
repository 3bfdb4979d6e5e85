// Package database is an example operator that manages workloads. Each Database owns a StatefulSet
// with volume claims, a Service, and a Job for each backup. Its tests run on simulated nodes.
package database

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A Database is a set of replicas, each with a volume.
type Database struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`

	Spec   Spec   `json:"spec"`
	Status Status `json:"status"`
}

// Spec is what a Database should be.
type Spec struct {
	Image    string `json:"image"`
	Replicas int32  `json:"replicas"`
	// KeepData keeps the claims when the Database is deleted.
	KeepData bool `json:"keepData"`
	// Backup names a backup to take, once the Database is ready.
	Backup string `json:"backup"`
}

// Status has the condition Ready, and the last backup that succeeded.
type Status struct {
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	LastBackup string             `json:"lastBackup,omitempty"`
}

// DeepCopyObject implements runtime.Object.
func (d *Database) DeepCopyObject() runtime.Object {
	duplicate := *d
	duplicate.ObjectMeta, duplicate.Status.Conditions = *d.DeepCopy(), slices.Clone(d.Status.Conditions)
	return &duplicate
}

// DatabaseList is a list of Databases.
type DatabaseList struct { //nolint:revive // The name is the kind's.
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`

	Items []Database `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (l *DatabaseList) DeepCopyObject() runtime.Object {
	list := &DatabaseList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for _, item := range l.Items {
		list.Items = append(list.Items, *item.DeepCopyObject().(*Database))
	}
	return list
}

// AddToScheme registers the kinds.
func AddToScheme(scheme *runtime.Scheme) {
	version := schema.GroupVersion{Group: "example.com", Version: "v1"}
	scheme.AddKnownTypes(version, &Database{}, &DatabaseList{})
	metav1.AddToGroupVersion(scheme, version)
}
