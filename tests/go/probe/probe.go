package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

var (
	orders = prometheus.NewCounterVec(prometheus.CounterOpts{Name: "probe_orders_total", Help: "Orders."}, []string{"do"})
	sizes  = prometheus.NewHistogram(prometheus.HistogramOpts{Name: "probe_size", Help: "Sizes.", Buckets: []float64{1, 10}})
)

func init() { metrics.Registry.MustRegister(orders, sizes) }

type probe struct {
	client.Client
	manager ctrl.Manager
	isIll   atomic.Bool
	reads   atomic.Int64
	// seen has the name of each object that this process has reconciled.
	seen sync.Map
}

func (p *probe) usersOf(ctx context.Context, account client.Object) (requests []ctrl.Request) {
	var users corev1.ConfigMapList
	if err := p.List(ctx, &users, client.MatchingFields{".data.account": account.GetName()}); err != nil {
		panic(err)
	}
	for _, user := range users.Items {
		requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKeyFromObject(&user)})
	}
	return requests
}

func (p *probe) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	order := &corev1.ConfigMap{}
	if err := p.Get(ctx, request.NamespacedName, order); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	p.seen.Store(order.Name, true)
	original := order.DeepCopy()
	if _, isDone := order.Data["result"]; isDone && order.Data["always"] == "" {
		return ctrl.Result{}, nil
	}
	orders.WithLabelValues(order.Data["do"]).Inc()
	switch order.Data["do"] {
	case "fail":
		return ctrl.Result{}, errors.New("told to fail")
	case "give-up":
		return ctrl.Result{}, reconcile.TerminalError(errors.New("told to give up"))
	case "panic":
		panic("told to panic")
	case "read":
		if isDone, err := p.read(ctx, order); !isDone {
			return ctrl.Result{RequeueAfter: time.Nanosecond}, err
		}
	}
	result, err := p.obey(ctx, order)
	if err != nil {
		result = "error: " + err.Error()
	}
	if earlier, isDone := order.Data["result"]; isDone && earlier == result {
		return ctrl.Result{}, nil
	}
	if order.Data == nil {
		order.Data = map[string]string{}
	}
	order.Data["result"] = result
	err = p.Patch(ctx, order, client.MergeFrom(original))
	if order.Data["do"] == "exit" {
		os.Exit(3)
	}
	return ctrl.Result{}, err
}

// read makes data.each reads, and returns whether all objects together have made data.reads.
func (p *probe) read(ctx context.Context, order *corev1.ConfigMap) (bool, error) {
	each, _ := strconv.Atoi(order.Data["each"])
	wanted, err := strconv.ParseInt(order.Data["reads"], 10, 64)
	for i := 0; i < each && err == nil; i++ {
		err = p.Get(ctx, client.ObjectKeyFromObject(order), &corev1.ConfigMap{})
	}
	return err == nil && p.reads.Add(int64(each)) >= wanted, err
}

func (p *probe) obey(ctx context.Context, order *corev1.ConfigMap) (string, error) {
	switch order.Data["do"] {
	case "client":
		return p.tryClient(ctx, order)
	case "read":
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return fmt.Sprint(stats.NumGC), nil
	case "remember":
		_, isKnown := p.seen.Load(order.Data["other"])
		return fmt.Sprint(isKnown), nil
	case "own":
		secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: order.Namespace, Name: order.Name}}
		_, err := ctrl.CreateOrUpdate(ctx, p.Client, secret, func() error { return ctrl.SetControllerReference(order, secret, p.Scheme()) })
		return string(secret.UID), err
	case "account":
		account := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceAccount"}}
		err := p.Get(ctx, client.ObjectKey{Namespace: order.Namespace, Name: order.Data["account"]}, account)
		return account.Labels["say"], client.IgnoreNotFound(err)
	case "report":
		p.manager.GetEventRecorderFor("probe").Event(order, corev1.EventTypeNormal, "OldAPI", "told to report")
		p.manager.GetEventRecorder("probe").Eventf(order, nil, corev1.EventTypeWarning, "NewAPI", "Report", "told %s", "to report")
		ctrl.LoggerFrom(ctx).Info("through logr", "number", 7)
		klog.InfoS("through klog")
		sizes.Observe(2.5)
		sizes.Observe(30)
		p.isIll.Store(true)
		return string(controller.ReconcileIDFromContext(ctx)), nil
	case "process":
		text, err := os.ReadFile(order.Data["file"])
		zone, zoneErr := time.LoadLocation("Asia/Tokyo")
		isWritable := os.WriteFile(order.Data["file"], nil, 0o600) == nil
		return fmt.Sprint(os.Args[0], " ", os.Environ(), " ", string(text), " ", isWritable, " ", zone), errors.Join(err, zoneErr)
	case "http":
		response, err := (&http.Client{Transport: &http.Transport{}}).Get(order.Data["url"])
		if err != nil {
			return "", err
		}
		body, err := io.ReadAll(response.Body)
		return response.Status + " " + string(body), errors.Join(err, response.Body.Close())
	case "socket":
		_, err := net.Listen("tcp", "127.0.0.1:0")
		return "", err
	case "leave-behind":
		p.leaveBehind(order.Namespace)
	case "wait":
		time.Sleep(2 * time.Second)
	}
	return "done", nil
}

// leaveBehind starts a timer and a goroutine that write later.
func (p *probe) leaveBehind(namespace string) {
	write := func(name string) {
		err := p.Create(context.Background(), &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}})
		ctrl.Log.Info("a late write has ended", "name", name, "result", fmt.Sprint(err))
	}
	time.AfterFunc(time.Second, func() { write("by-timer") })
	go func() {
		time.Sleep(time.Second)
		write("by-goroutine")
	}()
}
