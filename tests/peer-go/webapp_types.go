package main

import (
	"maps"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

type WebApp struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Image    string            `json:"image"`
		Replicas int32             `json:"replicas"`
		Port     int32             `json:"port"`
		Env      map[string]string `json:"env"`
	} `json:"spec"`
	Status struct {
		ObservedGeneration int64              `json:"observedGeneration"`
		ReadyReplicas      int32              `json:"readyReplicas"`
		Conditions         []metav1.Condition `json:"conditions"`
	} `json:"status"`
}

type WebAppList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []WebApp `json:"items"`
}

func (app *WebApp) DeepCopyObject() runtime.Object {
	out := *app
	app.DeepCopyInto(&out.ObjectMeta)
	out.Spec.Env, out.Status.Conditions = maps.Clone(app.Spec.Env), slices.Clone(app.Status.Conditions)
	return &out
}

func (list *WebAppList) DeepCopyObject() runtime.Object {
	out := *list
	out.Items = slices.Clone(list.Items)
	for i := range out.Items {
		out.Items[i] = *list.Items[i].DeepCopyObject().(*WebApp)
	}
	return &out
}
