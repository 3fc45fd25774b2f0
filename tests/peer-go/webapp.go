package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/intstr"
	appsapply "k8s.io/client-go/applyconfigurations/apps/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

var webAppVersion = schema.GroupVersion{Group: "davit.example", Version: "v1"}

// webApps does what the guest webapp does for a WebApp that has its children and its status. Where the
// guest would adopt, repair or report, it fails.
type webApps struct{ client.Client }

func setUpWebApps(manager ctrl.Manager) error {
	manager.GetScheme().AddKnownTypes(webAppVersion, &WebApp{}, &WebAppList{})
	metav1.AddToGroupVersion(manager.GetScheme(), webAppVersion)
	return ctrl.NewControllerManagedBy(manager).For(&WebApp{}).Owns(&appsv1.Deployment{}).Owns(&corev1.Service{}).
		Complete(reconcile.AsReconciler(manager.GetClient(), webApps{manager.GetClient()}))
}

func (r webApps) Reconcile(ctx context.Context, app *WebApp) (ctrl.Result, error) {
	var deployment appsv1.Deployment
	var service corev1.Service
	key := client.ObjectKeyFromObject(app)
	if err := errors.Join(r.Get(ctx, key, &deployment), r.Get(ctx, key, &service)); err != nil {
		return ctrl.Result{}, err
	}
	ports := service.Spec.Ports
	if !metav1.IsControlledBy(&deployment, app) || !metav1.IsControlledBy(&service, app) || len(ports) != 1 || ports[0].Port != app.Spec.Port {
		return ctrl.Result{}, errors.New("a child needs repair")
	}

	labels := map[string]string{"davit.example/webapp": app.Name}
	owner := metaapply.OwnerReference().WithAPIVersion(webAppVersion.String()).WithKind("WebApp").WithName(app.Name).WithUID(app.UID).WithController(true)
	owner.BlockOwnerDeletion = deployment.OwnerReferences[0].BlockOwnerDeletion
	container := coreapply.Container().WithName("app").WithImage(app.Spec.Image).WithPorts(coreapply.ContainerPort().WithContainerPort(app.Spec.Port))
	for _, name := range slices.Sorted(maps.Keys(app.Spec.Env)) {
		container.WithEnv(coreapply.EnvVar().WithName(name).WithValue(app.Spec.Env[name]))
	}
	template := coreapply.PodTemplateSpec().WithLabels(labels).WithSpec(coreapply.PodSpec().WithContainers(container))
	wantedDeployment := appsapply.Deployment(app.Name, app.Namespace).WithLabels(labels).WithOwnerReferences(owner).
		WithSpec(appsapply.DeploymentSpec().WithReplicas(app.Spec.Replicas).WithSelector(metaapply.LabelSelector().WithMatchLabels(labels)).WithTemplate(template))
	port := coreapply.ServicePort().WithName("http").WithPort(app.Spec.Port).WithTargetPort(intstr.FromInt32(app.Spec.Port))
	wantedService := coreapply.Service(app.Name, app.Namespace).WithLabels(labels).WithOwnerReferences(owner).
		WithSpec(coreapply.ServiceSpec().WithSelector(labels).WithPorts(port))
	force := []client.ApplyOption{client.FieldOwner("webapp"), client.ForceOwnership}
	if err := errors.Join(r.Apply(ctx, wantedDeployment, force...), r.Apply(ctx, wantedService, force...)); err != nil {
		return ctrl.Result{}, err
	}

	ready := ptr.Deref(ptr.Deref(wantedDeployment.Status, appsapply.DeploymentStatusApplyConfiguration{}).ReadyReplicas, 0)
	condition := meta.FindStatusCondition(app.Status.Conditions, "Ready")
	message := fmt.Sprintf("%d of %d replicas are ready", ready, app.Spec.Replicas)
	if app.Status.ObservedGeneration != app.Generation || app.Status.ReadyReplicas != ready || condition == nil || condition.Message != message {
		return ctrl.Result{}, errors.New("the status is outdated")
	}
	return ctrl.Result{}, nil
}
