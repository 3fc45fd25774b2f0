// KubeRay's controller and webhook for clusters, imported as they are.
package main

import (
	"errors"
	"os"
	"strconv"

	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	config "github.com/ray-project/kuberay/ray-operator/apis/config/v1alpha1"
	rayv1 "github.com/ray-project/kuberay/ray-operator/apis/ray/v1"
	"github.com/ray-project/kuberay/ray-operator/controllers/ray"
	webhooks "github.com/ray-project/kuberay/ray-operator/pkg/webhooks/v1"
)

func main() {
	ctrl.SetLogger(zap.New())
	if err := run(); err != nil {
		ctrl.Log.Error(err, "the operator has failed")
		os.Exit(1)
	}
}

func run() error {
	if err := rayv1.AddToScheme(scheme.Scheme); err != nil {
		return err
	}
	// Only a native run uses these two.
	port, _ := strconv.Atoi(os.Getenv("WEBHOOK_PORT"))
	m, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Metrics:       server.Options{BindAddress: "0"},
		WebhookServer: webhook.NewServer(webhook.Options{Host: "127.0.0.1", Port: port, CertDir: os.Getenv("WEBHOOK_CERTS")}),
	})
	if err != nil {
		return err
	}
	ctx := ctrl.SetupSignalHandler()
	err = errors.Join(
		ray.NewReconciler(m, ray.RayClusterReconcilerOptions{}).SetupWithManager(m, 2),
		webhooks.SetupRayClusterWebhookWithManager(m, config.Configuration{}),
	)
	if err != nil {
		return err
	}
	return m.Start(ctx)
}
