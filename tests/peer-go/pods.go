package main

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

const maxRestarts = 10

// podChecker does what the guest pods does.
type podChecker struct{}

func setUpPods(manager ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(manager).For(&corev1.Pod{}).
		Complete(reconcile.AsReconciler(manager.GetClient(), podChecker{}))
}

func (podChecker) Reconcile(_ context.Context, pod *corev1.Pod) (ctrl.Result, error) {
	containers := pod.Status.ContainerStatuses
	restartsOften := func(container corev1.ContainerStatus) bool { return container.RestartCount > maxRestarts }
	if len(containers) == 0 || slices.ContainsFunc(containers, restartsOften) {
		return ctrl.Result{}, errors.New("the Pod is not healthy")
	}
	return ctrl.Result{}, nil
}
