//go:build wasip1

package sdk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"davit.example/sdk/internal/kinds"
)

// hostCache notes in setup what is watched and indexed. Later it reads that from the host.
type hostCache struct {
	scheme   *runtime.Scheme
	options  cache.Options
	byObject map[schema.GroupVersionKind]cache.ByObject
	watched  []*watchedKind
	// scopes are by the name of their watch.
	scopes map[string]*scope
	// registerWith gets the handlers of the controller whose sources are starting.
	registerWith *eventHandlers
}

// A watchedKind is what one informer would hold natively.
type watchedKind struct {
	kind         kinds.Kind
	metadataOnly bool
	scopes       []*scope
	indexes      []fieldIndex
}

type fieldIndex struct {
	field, name string
	prototype   client.Object
	extract     client.IndexerFunc
}

var errFixedWatches = errors.New("a component's watches and indexes are fixed once the manager has started")

func newHostCache(scheme *runtime.Scheme, options cache.Options) (*hostCache, error) {
	c := &hostCache{
		scheme: scheme, options: options,
		byObject: map[schema.GroupVersionKind]cache.ByObject{}, scopes: map[string]*scope{},
	}
	for object, settings := range options.ByObject {
		gvk, err := apiutil.GVKForObject(object, scheme)
		if err != nil {
			return nil, fmt.Errorf("failed to get GVK for type %T: %w", object, err)
		}
		c.byObject[gvk] = settings
	}
	return c, nil
}

func isMetadata(object runtime.Object) bool {
	switch object.(type) {
	case *metav1.PartialObjectMetadata, *metav1.PartialObjectMetadataList:
		return true
	}
	return false
}

func (c *hostCache) find(gvk schema.GroupVersionKind, metadataOnly bool) *watchedKind {
	for _, watched := range c.watched {
		if gvkOf(watched.kind) == gvk && watched.metadataOnly == metadataOnly {
			return watched
		}
	}
	return nil
}

func (c *hostCache) watch(object client.Object) (*watchedKind, error) {
	gvk, err := apiutil.GVKForObject(object, c.scheme)
	if err != nil {
		return nil, err
	}
	if watched := c.find(gvk, isMetadata(object)); watched != nil {
		return watched, nil
	}
	if guest.isSetUp {
		return nil, errFixedWatches
	}
	watched := &watchedKind{kind: guest.kinds.guess(gvk), metadataOnly: isMetadata(object)}
	watched.scopes = c.scopesOf(watched)
	for _, scope := range watched.scopes {
		parts := []string{watched.kind.Plural, gvk.Version, gvk.Group, scope.namespace}
		if watched.metadataOnly {
			parts = append(parts, "metadata")
		}
		scope.watch = strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ".")
		c.scopes[scope.watch] = scope
	}
	c.watched = append(c.watched, watched)
	return watched, nil
}

func (c *hostCache) IndexField(_ context.Context, object client.Object, field string, extract client.IndexerFunc) error {
	if guest.isSetUp {
		return errFixedWatches
	}
	watched, err := c.watch(object)
	if err != nil {
		return err
	}
	if watched.index(field) != nil {
		return fmt.Errorf("indexer conflict: map[field:%s:{}]", field)
	}
	name := plainName(field)
	for slices.ContainsFunc(watched.indexes, func(other fieldIndex) bool { return other.name == name }) {
		name += "_"
	}
	watched.indexes = append(watched.indexes, fieldIndex{field, name, object, extract})
	return nil
}

func (w *watchedKind) index(field string) *fieldIndex {
	if i := slices.IndexFunc(w.indexes, func(index fieldIndex) bool { return index.field == field }); i >= 0 {
		return &w.indexes[i]
	}
	return nil
}

func (o *operator) Index(watch, name, json string) ([]string, error) {
	scope := o.manager.cache.scopes[watch]
	indexes := scope.watched.indexes
	index := indexes[slices.IndexFunc(indexes, func(index fieldIndex) bool { return index.name == name })]
	object, err := scope.decode(index.prototype, json, never)
	if err != nil {
		return nil, err
	}
	return index.extract(object), nil
}

func (c *hostCache) GetInformer(_ context.Context, object client.Object, _ ...cache.InformerGetOption) (cache.Informer, error) {
	watched, err := c.watch(object)
	if err != nil {
		return nil, err
	}
	return informer{watched: watched, prototype: object}, nil
}

func (c *hostCache) GetInformerForKind(ctx context.Context, gvk schema.GroupVersionKind, _ ...cache.InformerGetOption) (cache.Informer, error) {
	object, err := c.scheme.New(gvk)
	if err != nil {
		return nil, err
	}
	return c.GetInformer(ctx, object.(client.Object))
}

func (*hostCache) RemoveInformer(context.Context, client.Object) error { return errFixedWatches }
func (*hostCache) WaitForCacheSync(context.Context) bool               { return true }

func (*hostCache) Start(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

// These embed their interfaces, whose methods differ between versions of client-go.
type (
	informer struct {
		cache.Informer
		watched   *watchedKind
		prototype client.Object
	}
	registration struct {
		toolscache.ResourceEventHandlerRegistration
	}
)

func (registration) HasSynced() bool { return true }
func (informer) HasSynced() bool     { return true }
func (informer) IsStopped() bool     { return false }

func (i informer) AddEventHandler(handler toolscache.ResourceEventHandler) (toolscache.ResourceEventHandlerRegistration, error) {
	if guest.isSetUp {
		return nil, errFixedWatches
	}
	handlers := guest.manager.cache.registerWith
	if handlers == nil {
		handlers = &guest.manager.upkeep.handlers
	}
	handlers.all = append(handlers.all, eventHandler{ResourceEventHandler: handler, watched: i.watched, prototype: i.prototype})
	return registration{}, nil
}

func (i informer) AddEventHandlerWithOptions(handler toolscache.ResourceEventHandler, _ toolscache.HandlerOptions) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandler(handler)
}

func (i informer) AddEventHandlerWithResyncPeriod(handler toolscache.ResourceEventHandler, _ time.Duration) (toolscache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandler(handler)
}

func (informer) RemoveEventHandler(toolscache.ResourceEventHandlerRegistration) error {
	return errFixedWatches
}

func (informer) AddIndexers(toolscache.Indexers) error {
	return errors.New("a component's informers take no indexers; use the manager's FieldIndexer")
}
