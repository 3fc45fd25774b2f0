//go:build wasip1

package sdk

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"davit.example/sdk/internal/wit"
)

// An eventHandler gets the changes of one kind, in the type of prototype.
type eventHandler struct {
	toolscache.ResourceEventHandler
	watched   *watchedKind
	prototype client.Object
	// trigger is what the host can do in the handler's place, without calling the guest; or nil.
	trigger any
}

type eventHandlers struct {
	all   []eventHandler
	queue collectingQueue
}

// startSources lets each source register its handler with the cache.
func (c *controller) startSources(m *hostManager) error {
	sources := *c.sources
	*c.sources = nil
	defer func() { m.cache.registerWith = nil }()
	for _, from := range sources {
		typeName, _, _ := strings.Cut(strings.TrimPrefix(fmt.Sprintf("%T", from), "*"), "[")
		if typeName != "internal.Kind" {
			guest.settings.refuse(c.name+"/"+typeName, fmt.Sprintf(
				"the controller %s has a %s, and only changes of objects can trigger a component", c.name, typeName))
			continue
		}
		if fieldOf(from, "Cache").Interface() != any(m.cache) {
			guest.settings.refuse(c.name+"/cache", "the controller "+c.name+" watches through another cache than the manager's")
			continue
		}
		// The source would retry this error forever.
		if _, err := m.cache.watch(fieldOf(from, "Type").Interface().(client.Object)); err != nil {
			return fmt.Errorf("the controller %s cannot watch: %w", c.name, err)
		}
		m.cache.registerWith = &c.handlers
		if err := from.Start(m.baseContext, &c.handlers.queue); err != nil {
			return err
		}
		if err := from.(source.SyncingSource).WaitForSync(context.Background()); err != nil {
			return err
		}
		c.handlers.all[len(c.handlers.all)-1].trigger = builtinTrigger(from)
	}
	return nil
}

// builtinTrigger recognises a For or an Owns without predicates.
func builtinTrigger(kindSource source.Source) any {
	if fieldOf(kindSource, "Predicates").Len() > 0 {
		return nil
	}
	handler := fieldOf(kindSource, "Handler").Interface()
	name := reflect.TypeOf(handler).String()
	if strings.HasPrefix(name, "*handler.TypedEnqueueRequestForObject[") {
		return "ownKey"
	}
	if strings.HasPrefix(name, "*handler.enqueueRequestForOwner[") && fieldOf(handler, "isController").Bool() {
		owner, _ := field[schema.GroupKind](handler, "groupKind")
		if kind, ok := guest.kinds.byKind(owner.WithVersion("")); ok {
			return map[string]any{"owner": kind}
		}
	}
	return nil
}

// triggers returns the declaration of what the changes of a kind queue.
func (h *eventHandlers) triggers(watched *watchedKind) (triggers []any) {
	for _, handler := range h.all {
		trigger := handler.trigger
		if trigger == nil {
			trigger = "filter"
		}
		isKnown := slices.ContainsFunc(triggers, func(other any) bool { return reflect.DeepEqual(other, trigger) })
		if handler.watched == watched && !isKnown {
			triggers = append(triggers, trigger)
		}
	}
	return triggers
}

func (o *operator) Filter(call wit.Call, watch, old, new string) ([]wit.Key, error) {
	_, end := beginCall(call, true)
	defer end()
	handlers, scope := &o.manager.upkeep.handlers, o.manager.cache.scopes[watch]
	if c := o.manager.controllerNamed(call.Name); c != nil {
		handlers = &c.handlers
	}
	for _, handler := range handlers.all {
		if handler.watched == scope.watched && handler.trigger == nil {
			if err := handler.handle(scope, old, new); err != nil {
				return nil, err
			}
		}
	}
	keys := handlers.queue.keys
	handlers.queue.keys = nil
	return keys, nil
}

func (h eventHandler) handle(from *scope, oldJSON, newJSON string) error {
	if oldJSON == "" {
		// Most objects of a first list are never read, so they are not worth keeping.
		added, err := from.decode(h.prototype, newJSON, never)
		if err == nil {
			h.OnAdd(added, !guest.manager.isElected)
		}
		return err
	}
	old, err := from.decode(h.prototype, oldJSON, never)
	if err != nil {
		return err
	}
	if newJSON == "" {
		h.OnDelete(old)
		return nil
	}
	updated, err := from.decode(h.prototype, newJSON, atOnce)
	if err == nil {
		h.OnUpdate(old, updated)
	}
	return err
}

// collectingQueue notes the keys that handlers add. A filter cannot delay a key.
type collectingQueue struct{ keys []wit.Key }

var _ workqueue.TypedRateLimitingInterface[reconcile.Request] = &collectingQueue{}

func (q *collectingQueue) Add(request reconcile.Request) {
	q.keys = append(q.keys, wit.Key(request.NamespacedName))
}

func (q *collectingQueue) AddAfter(request reconcile.Request, delay time.Duration) {
	if delay > 0 {
		noteOnce("an event handler's delay is not kept, so its key is reconciled at once", "call", "AddAfter")
	}
	q.Add(request)
}

func (q *collectingQueue) AddRateLimited(request reconcile.Request) { q.Add(request) }
func (q *collectingQueue) Len() int                                 { return len(q.keys) }
func (*collectingQueue) Get() (reconcile.Request, bool)             { return reconcile.Request{}, true }
func (*collectingQueue) NumRequeues(reconcile.Request) int          { return 0 }
func (*collectingQueue) ShuttingDown() bool                         { return false }
func (*collectingQueue) Done(reconcile.Request)                     {}
func (*collectingQueue) Forget(reconcile.Request)                   {}
func (*collectingQueue) ShutDown()                                  {}
func (*collectingQueue) ShutDownWithDrain()                         {}
