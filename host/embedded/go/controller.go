package main

import (
	"cmp"
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// Greeter writes a greeting into each ConfigMap that asks for one.
type Greeter struct{ client.Client }

// Reconcile runs for each object at the start, when it changes and after a swap. An error is retried.
func (g *Greeter) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var configMap corev1.ConfigMap
	if err := g.Get(ctx, request.NamespacedName, &configMap); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	original := configMap.DeepCopy()
	if !greet(&configMap) {
		return ctrl.Result{}, nil
	}
	ctrl.LoggerFrom(ctx).Info("greeting", "greeting", configMap.Data["greeting"])
	return ctrl.Result{}, g.Patch(ctx, &configMap, client.MergeFrom(original))
}

// greet returns whether it has changed the object.
func greet(configMap *corev1.ConfigMap) bool {
	name := cmp.Or(configMap.Data["name"], "stranger")
	greeting := fmt.Sprintf("Hello, %s!", name)
	if configMap.Data["greeting"] == greeting {
		return false
	}
	if configMap.Data == nil {
		configMap.Data = map[string]string{}
	}
	configMap.Data["greeting"] = greeting
	return true
}
