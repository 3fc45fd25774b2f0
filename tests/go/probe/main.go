// An operator that uses much of controller-runtime. Tests run it natively and as a component.
//
// It reconciles the ConfigMaps labelled probe. It does what data.do says, and writes what it saw to
// data.result.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

var (
	namespace  = flag.String("namespace", "", "the only namespace to watch")
	background = flag.Bool("background", false, "add a Runnable and a channel source")
	pods       = flag.Bool("pods", false, "only read each Pod, for the benchmark")
	late       = flag.Duration("late", -1, "set the controller up in a goroutine, after this wait")
	fatal      = flag.String("fatal", "", "exit through klog with this text")
	metricsAt  = flag.String("metrics", "0", "the address of a native run's metrics")
)

func main() {
	flag.Parse()
	ctrl.SetLogger(zap.New())
	if err := run(); err != nil {
		ctrl.Log.Error(err, "the probe has failed")
		os.Exit(1)
	}
}

func tidyUp(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func run() error {
	if *fatal != "" {
		klog.Fatal(*fatal)
	}
	if _, err := os.Stat("/optional"); !errors.Is(err, os.ErrNotExist) {
		return fmt.Errorf("an absent file gives: %w", err)
	}
	if *namespace == "" {
		return errors.New("-namespace is missing")
	}
	ours, err := labels.Parse("probe")
	if err != nil {
		return err
	}
	m, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Metrics: server.Options{BindAddress: *metricsAt},
		Cache: cache.Options{
			DefaultNamespaces: map[string]cache.Config{*namespace: {}},
			ByObject:          map[client.Object]cache.ByObject{&corev1.ConfigMap{}: {Label: ours}},
		},
	})
	if err != nil {
		return err
	}
	setUp := setUpProbe
	if *pods {
		setUp = setUpPodReader
	}
	if *late >= 0 {
		go func() {
			time.Sleep(*late)
			if err := setUp(m); err != nil {
				panic(err)
			}
		}()
	} else if err := setUp(m); err != nil {
		return err
	}
	return m.Start(ctrl.SetupSignalHandler())
}

func setUpPodReader(m ctrl.Manager) error {
	read := func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		return ctrl.Result{}, client.IgnoreNotFound(m.GetClient().Get(ctx, request.NamespacedName, &corev1.Pod{}))
	}
	return ctrl.NewControllerManagedBy(m).For(&corev1.Pod{}).Complete(reconcile.Func(read))
}

func setUpProbe(m ctrl.Manager) error {
	p := &probe{Client: m.GetClient(), manager: m}
	for _, field := range []string{"account", "colour"} {
		err := m.GetFieldIndexer().IndexField(context.Background(), &corev1.ConfigMap{}, ".data."+field, func(object client.Object) []string {
			return []string{object.(*corev1.ConfigMap).Data[field]}
		})
		if err != nil {
			return err
		}
	}
	notQuiet := predicate.NewPredicateFuncs(func(object client.Object) bool { return object.GetLabels()["quiet"] == "" })
	b := ctrl.NewControllerManagedBy(m).Named("probe").
		WithOptions(controller.Options{MaxConcurrentReconciles: 4}).
		For(&corev1.ConfigMap{}).
		Owns(&corev1.Secret{}).
		Watches(&corev1.ServiceAccount{}, handler.EnqueueRequestsFromMapFunc(p.usersOf), builder.OnlyMetadata, builder.WithPredicates(notQuiet))
	if *background {
		b = b.WatchesRawSource(source.Channel(make(chan event.GenericEvent), &handler.EnqueueRequestForObject{}))
		if err := m.Add(manager.RunnableFunc(tidyUp)); err != nil {
			return err
		}
	}
	return errors.Join(b.Complete(p), m.AddReadyzCheck("well", func(*http.Request) error {
		if p.isIll.Load() {
			return errors.New("told to be ill")
		}
		return nil
	}))
}
