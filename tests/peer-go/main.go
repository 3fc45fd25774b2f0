// The benchmark's guests on controller-runtime.
package main

import (
	"context"
	"flag"
	"log"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

func main() {
	work := flag.String("work", "webhooks", "webhooks, pods or webapp")
	port := flag.Int("port", 9443, "the webhooks' port on loopback")
	certDir := flag.String("cert-dir", "", "the folder with tls.crt and tls.key")
	namespace := flag.String("namespace", "", "the controller's namespace")
	metrics := flag.String("metrics", "0", "the address of the metrics")
	flag.Parse()
	ctrl.SetLogger(logr.Discard())

	switch *work {
	case "webhooks":
		log.Fatal(serveWebhooks(scheme.Scheme, *port, *certDir))
	case "pods":
		log.Fatal(runController(setUpPods, *namespace, *metrics))
	case "webapp":
		log.Fatal(runController(setUpWebApps, *namespace, *metrics))
	}
	log.Fatalf("there is no work %q", *work)
}

func runController(setUp func(ctrl.Manager) error, namespace, metrics string) error {
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Cache: cache.Options{
			DefaultNamespaces: map[string]cache.Config{namespace: {}},
			DefaultTransform:  cache.TransformStripManagedFields(),
		},
		Controller: config.Controller{MaxConcurrentReconciles: 4, CacheSyncTimeout: 15 * time.Minute},
		Metrics:    server.Options{BindAddress: metrics},
	})
	if err != nil {
		return err
	}
	if err := setUp(manager); err != nil {
		return err
	}
	return manager.Start(context.Background())
}
