// JobSet's controllers and webhooks, imported as they are.
package main

import (
	"context"
	"errors"
	"os"
	"strconv"

	"github.com/open-policy-agent/cert-controller/pkg/rotator"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	jobset "sigs.k8s.io/jobset/api/jobset/v1alpha2"
	"sigs.k8s.io/jobset/pkg/controllers"
	"sigs.k8s.io/jobset/pkg/metrics"
	"sigs.k8s.io/jobset/pkg/webhooks"
)

func main() {
	ctrl.SetLogger(zap.New())
	if err := run(); err != nil {
		ctrl.Log.Error(err, "the operator has failed")
		os.Exit(1)
	}
}

func run() error {
	if err := jobset.AddToScheme(scheme.Scheme); err != nil {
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
	metrics.Register()
	certsReady := make(chan struct{})
	if os.Getenv("WEBHOOK_CERTS") != "" {
		close(certsReady)
	} else if err := rotator.AddRotator(m, &rotator.CertRotator{
		SecretKey: types.NamespacedName{Namespace: "default", Name: "certificates"}, IsReady: certsReady,
	}); err != nil {
		return err
	}
	// As JobSet's own main does.
	go func() {
		<-certsReady
		if err := setUp(ctx, m); err != nil {
			panic(err)
		}
	}()
	return m.Start(ctx)
}

func setUp(ctx context.Context, m ctrl.Manager) error {
	return errors.Join(
		controllers.SetupJobSetIndexes(ctx, m.GetFieldIndexer()),
		controllers.SetupPodIndexes(ctx, m.GetFieldIndexer()),
		controllers.NewJobSetReconciler(m.GetClient(), m.GetScheme(), m.GetEventRecorder("jobset")).SetupWithManager(m),
		controllers.NewPodReconciler(m.GetClient(), m.GetScheme(), m.GetEventRecorder("pod")).SetupWithManager(m),
		webhooks.Setup(m),
	)
}
