//go:build wasip1

package sdk

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	goruntime "runtime"
	_ "unsafe" // For go:linkname.

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/conversion"
)

// hostManager collects what main sets up. Leader election, probes and listeners are the host's, so
// the options for those are not used.
type hostManager struct {
	options     manager.Options
	config      *rest.Config
	httpClient  *http.Client
	mapper      meta.RESTMapper
	cache       *hostCache
	client      client.Client
	apiReader   client.Reader
	baseContext context.Context
	elected     chan struct{}
	isElected   bool

	controllers []*controller
	upkeep      upkeep
	webhooks    webhookServer
	converters  conversion.Registry
	metrics     ownMetrics
}

// newManager takes the place of manager.New.
//
//go:linkname newManager
func newManager(config *rest.Config, options manager.Options) (_ manager.Manager, err error) {
	if config == nil {
		return nil, errors.New("must specify Config")
	}
	if guest.manager != nil {
		return nil, errors.New("a component has one manager, and this is the second; build each as a component")
	}
	if options.NewCache != nil {
		guest.settings.refuse("NewCache", "the manager has a cache of its own, and caches are the host's")
	}
	if options.Scheme == nil {
		options.Scheme = scheme.Scheme
	}
	if options.NewClient == nil {
		options.NewClient = client.New
	}
	if options.BaseContext == nil {
		options.BaseContext = context.Background
	}
	options.Controller.Logger = hostLogger
	m := &hostManager{
		options:     options,
		config:      config,
		baseContext: options.BaseContext(),
		elected:     make(chan struct{}),
		webhooks:    newWebhookServer(),
		converters:  conversion.NewRegistry(),
	}
	if m.httpClient, err = rest.HTTPClientFor(config); err != nil {
		return nil, err
	}
	m.mapper = &mapper{config: config, httpClient: m.httpClient}
	if m.cache, err = newHostCache(options.Scheme, options.Cache); err != nil {
		return nil, err
	}
	live := client.Options{HTTPClient: m.httpClient, Scheme: options.Scheme, Mapper: m.mapper}
	if m.apiReader, err = client.New(config, live); err != nil {
		return nil, err
	}
	if m.client, err = options.NewClient(config, m.cachedClientOptions()); err != nil {
		return nil, err
	}
	guest.manager = m
	return m, nil
}

func (m *hostManager) cachedClientOptions() client.Options {
	options, cached := m.options.Client, &client.CacheOptions{Reader: m.cache}
	// Only these fields: the host already shows a key its own writes.
	if given := options.Cache; given != nil {
		cached.DisableFor, cached.Unstructured = given.DisableFor, given.Unstructured
		if given.Reader != nil {
			cached.Reader = given.Reader
		}
	}
	options.Cache, options.Mapper = cached, m.mapper
	if options.Scheme == nil {
		options.Scheme = m.options.Scheme
	}
	if options.HTTPClient == nil {
		options.HTTPClient = m.httpClient
	}
	return options
}

// Start ends setup, and never returns.
func (m *hostManager) Start(context.Context) error {
	// Some operators set their controllers up in a goroutine. Each turn lets all goroutines run until
	// they block.
	for range 100 {
		goruntime.Gosched()
	}
	guest.mainEnded <- nil
	select {}
}

func (m *hostManager) Add(runnable manager.Runnable) error {
	if guest.isSetUp {
		return errors.New("nothing can be added to the manager after it has started")
	}
	if isOfCertController(runnable) {
		leaveOutRotator(runnable)
		return nil
	}
	switch found := runnable.(type) {
	case webhook.Server:
		if found != webhook.Server(&m.webhooks) {
			guest.settings.refuse("webhook.Server", "a second webhook server would listen on a socket")
		}
	case nativeController:
		if fieldOf(found, "startWatches").IsValid() {
			m.controllers = append(m.controllers, newController(found))
		} else {
			guest.settings.refuse(nameOf(found), "the controller is wrapped in a "+nameOf(found)+"; add it to the manager as it is")
		}
	default:
		name := nameOf(runnable)
		why := "the Runnable " + name + " would run in the background, and a component runs only when it is called"
		if typed, ok := runnable.(interface{ GetLogger() logr.Logger }); ok && fieldOf(typed, "Do").IsValid() {
			name = fieldOf(typed, "Name").String()
			why = "the controller " + name + " has keys of another type than reconcile.Request"
		}
		guest.settings.refuse(name, why)
	}
	return nil
}

func isOfCertController(runnable manager.Runnable) bool {
	return reflect.Indirect(reflect.ValueOf(runnable)).Type().PkgPath() == "github.com/open-policy-agent/cert-controller/pkg/rotator"
}

// leaveOutRotator says that the certificates are ready, since operators wait for that before they
// set their controllers up.
func leaveOutRotator(part manager.Runnable) {
	guest.settings.refuse("cert-controller", "its certificate rotator would run in the background; it is not needed, "+
		"since the host has the certificates")
	if ready, _ := field[chan struct{}](part, "IsReady"); ready != nil {
		close(ready)
	}
}

// nameOf returns the name of a function, or else of the value's type.
func nameOf(value any) string {
	if function := reflect.ValueOf(value); function.Kind() == reflect.Func {
		return goruntime.FuncForPC(function.Pointer()).Name()
	}
	return fmt.Sprintf("%T", value)
}

func (m *hostManager) AddMetricsServerExtraHandler(path string, _ http.Handler) error {
	guest.settings.refuse(path, "the handler of "+path+" needs the metrics server, which is the host's")
	return nil
}

func (m *hostManager) AddHealthzCheck(name string, check healthz.Checker) error {
	return m.upkeep.addCheck(name, "liveness", check)
}

func (m *hostManager) AddReadyzCheck(name string, check healthz.Checker) error {
	return m.upkeep.addCheck(name, "readiness", check)
}

func (m *hostManager) Elected() <-chan struct{}                  { return m.elected }
func (m *hostManager) GetAPIReader() client.Reader               { return m.apiReader }
func (m *hostManager) GetCache() cache.Cache                     { return m.cache }
func (m *hostManager) GetClient() client.Client                  { return m.client }
func (m *hostManager) GetConfig() *rest.Config                   { return m.config }
func (m *hostManager) GetControllerOptions() config.Controller   { return m.options.Controller }
func (m *hostManager) GetConverterRegistry() conversion.Registry { return m.converters }
func (m *hostManager) GetFieldIndexer() client.FieldIndexer      { return m.cache }
func (m *hostManager) GetHTTPClient() *http.Client               { return m.httpClient }
func (m *hostManager) GetLogger() logr.Logger                    { return hostLogger }
func (m *hostManager) GetRESTMapper() meta.RESTMapper            { return m.mapper }
func (m *hostManager) GetScheme() *runtime.Scheme                { return m.options.Scheme }
func (m *hostManager) GetWebhookServer() webhook.Server          { return &m.webhooks }

func (m *hostManager) GetEventRecorderFor(string) record.EventRecorder {
	return coreRecorder{m.options.Scheme}
}

func (m *hostManager) GetEventRecorder(string) eventRecorder {
	return eventsRecorder{m.options.Scheme}
}
