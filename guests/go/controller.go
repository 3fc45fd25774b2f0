//go:build wasip1

package sdk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
	_ "unsafe" // For go:linkname.

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/util/workqueue"
	logf "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"davit.example/sdk/internal/wit"
)

// nativeController is controller-runtime's own. It is never started: the host has the queue and the
// workers.
type nativeController interface {
	reconcile.Reconciler
	Watch(source.Source) error
	GetLogger() logr.Logger
}

type controller struct {
	native    nativeController
	name      string
	loggerFor func(*reconcile.Request) logr.Logger
	sources   *[]source.Source
	handlers  eventHandlers
}

func newController(native nativeController) *controller {
	loggerFor, _ := field[func(*reconcile.Request) logr.Logger](native, "LogConstructor")
	return &controller{
		native:    native,
		name:      plainName(fieldOf(native, "Name").String()),
		loggerFor: loggerFor,
		sources:   fieldOf(native, "startWatches").Addr().Interface().(*[]source.Source),
	}
}

func (c *controller) workers() int {
	return min(int(fieldOf(c.native, "MaxConcurrentReconciles").Int()), maxWorkers)
}

// backoff returns the exponential part of the controller's rate limiter.
func (c *controller) backoff() *backoffDeclaration {
	limiter := fieldOf(c.native, "RateLimiter").Interface()
	candidates := []any{limiter}
	parts, _ := field[[]workqueue.TypedRateLimiter[reconcile.Request]](limiter, "limiters")
	for _, part := range parts {
		candidates = append(candidates, part)
	}
	for _, candidate := range candidates {
		base, hasBase := field[time.Duration](candidate, "baseDelay")
		longest, hasLongest := field[time.Duration](candidate, "maxDelay")
		if hasBase && hasLongest {
			first := max(min(base, longest).Milliseconds(), 1)
			return &backoffDeclaration{first, max(longest.Milliseconds(), first)}
		}
	}
	noteOnce("the host's backoff replaces a rate limiter that is not exponential", "controller", c.name)
	return nil
}

//go:linkname withReconcileID sigs.k8s.io/controller-runtime/pkg/internal/controller.addReconcileID
func withReconcileID(context.Context, types.UID) context.Context

func (c *controller) sync(ctx context.Context, key wit.Key) wit.Outcome {
	request, id := reconcile.Request{NamespacedName: types.NamespacedName(key)}, uuid.NewUUID()
	ctx = logf.IntoContext(ctx, c.loggerFor(&request).WithValues("reconcileID", id))
	result, err := c.native.Reconcile(withReconcileID(ctx, id), request)
	if late := *c.sources; len(late) > 0 && err == nil {
		err = fmt.Errorf("a watch was added after the manager started (%v), and a component's watches are fixed; "+
			"add it in SetupWithManager", late[0])
	}
	switch {
	case errors.Is(err, reconcile.TerminalError(nil)):
		return wit.Outcome{Kind: wit.Terminal, Message: err.Error()}
	case err != nil:
		return wit.Outcome{Kind: wit.Failed, Message: err.Error()}
	case result.RequeueAfter > 0:
		return wit.Outcome{Kind: wit.AgainAfter, Delay: result.RequeueAfter}
	case result.Requeue:
		return wit.Outcome{Kind: wit.Requeue}
	}
	return wit.Outcome{Kind: wit.Done}
}

// controllerNamed returns nil for the upkeep.
func (m *hostManager) controllerNamed(name string) *controller {
	if i := slices.IndexFunc(m.controllers, func(c *controller) bool { return c.name == name }); i >= 0 {
		return m.controllers[i]
	}
	return nil
}

func (o *operator) Sync(call wit.Call, key wit.Key) wit.Outcome {
	m := o.manager
	if !m.isElected {
		m.isElected = true
		close(m.elected)
	}
	ctx, end := beginCall(call, true)
	defer end()
	if c := m.controllerNamed(call.Name); c != nil {
		return c.sync(ctx, key)
	}
	return m.upkeep.sync(ctx)
}
