//go:build wasip1

package sdk

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

// These describe a native process.
var processCollectors = []string{"*prometheus.goCollector", "*prometheus.processCollector"}

// The host has its own metrics with these names.
var hostsPrefixes = []string{
	"certwatcher_", "controller_runtime_", "leader_election_", "process_", "rest_client_", "workqueue_",
}

// ownMetrics are the operator's collectors in controller-runtime's registry.
type ownMetrics struct {
	collectors []prometheus.Collector
	byDesc     map[string]*metric
	declared   []*metric
	series     map[string]*series
	nextReport time.Time
	// registered is the registry's own map.
	registered       map[uint64]prometheus.Collector
	registeredInMain int
}

// A metric is as in the declaration.
type metric struct {
	Name    string    `json:"name"`
	Kind    string    `json:"kind"`
	Help    string    `json:"help"`
	Labels  []string  `json:"labels,omitempty"`
	Buckets []float64 `json:"buckets,omitempty"`
}

// declare finds the metrics. A registry shows only those that have a series, so its fields are read.
func (o *ownMetrics) declare() error {
	registered, ok := field[map[uint64]prometheus.Collector](metrics.Registry, "collectorsByID")
	if !ok {
		return fmt.Errorf("the metrics registry is a %T, whose metrics cannot be listed", metrics.Registry)
	}
	unchecked, _ := field[[]prometheus.Collector](metrics.Registry, "uncheckedCollectors")
	for _, collector := range unchecked {
		if name := nameOf(collector); !slices.Contains(processCollectors, name) {
			guest.settings.refuse(name, "the collector "+name+" does not describe its metrics")
		}
	}
	o.byDesc, o.series = map[string]*metric{}, map[string]*series{}
	o.registered, o.registeredInMain = registered, len(registered)
	for _, collector := range registered {
		if slices.Contains(processCollectors, nameOf(collector)) {
			continue
		}
		descs := slices.DeleteFunc(drain(collector.Describe), func(desc *prometheus.Desc) bool {
			name := fieldOf(desc, "fqName").String()
			isHosts := slices.ContainsFunc(hostsPrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
			if strings.HasPrefix(name, "process_") {
				noteOnce("a metric is left out, since names that start with process_ are the host's", "metric", name)
			}
			return isHosts
		})
		if len(descs) > 0 {
			o.collectors = append(o.collectors, collector)
		}
		for _, desc := range descs {
			o.add(describeMetric(collector, desc))
		}
	}
	slices.SortFunc(o.declared, func(a, b *metric) int { return cmp.Compare(a.Name, b.Name) })
	return nil
}

func (o *ownMetrics) add(found *metric) {
	if o.byDesc[found.Name] != nil {
		return
	}
	o.byDesc[found.Name] = found
	if found.Kind != "summary" {
		o.declared = append(o.declared, found)
		return
	}
	noteOnce("a summary has its sum and count, but no quantiles", "metric", found.Name)
	o.declared = append(o.declared,
		&metric{Name: found.Name + "_sum", Kind: "gauge", Help: found.Help, Labels: found.Labels},
		&metric{Name: found.Name + "_count", Kind: "counter", Help: found.Help, Labels: found.Labels})
}

func describeMetric(collector prometheus.Collector, desc *prometheus.Desc) *metric {
	name := fieldOf(desc, "fqName").String()
	found := &metric{Name: name, Kind: "gauge", Help: cmp.Or(fieldOf(desc, "help").String(), name)}
	variable, _ := field[[]string](fieldOf(desc, "variableLabels").Interface(), "names")
	constant, _ := field[[]*dto.LabelPair](desc, "constLabelPairs")
	found.Labels = slices.Clone(variable)
	for _, pair := range constant {
		found.Labels = append(found.Labels, pair.GetName())
	}
	// The order of a sample's labels.
	slices.Sort(found.Labels)
	if i := slices.Index(found.Labels, "component"); i >= 0 {
		found.Labels[i] = "exported_component"
	}

	sample := sampleOf(collector, desc, len(variable))
	switch {
	case sample.Histogram != nil:
		found.Kind = "histogram"
		for _, bucket := range sample.Histogram.Bucket {
			found.Buckets = append(found.Buckets, bucket.GetUpperBound())
		}
	case sample.Summary != nil:
		found.Kind = "summary"
	case sample.Counter != nil, sample.Gauge == nil && strings.HasSuffix(name, "_total"):
		found.Kind = "counter"
	}
	return found
}

// sampleOf returns a sample that shows a metric's type, or an empty one.
func sampleOf(collector prometheus.Collector, desc *prometheus.Desc, labels int) *dto.Metric {
	var sample dto.Metric
	if vector, ok := field[*prometheus.MetricVec](collector, "MetricVec"); ok {
		values := slices.Repeat([]string{"\x00"}, labels)
		if child, err := vector.GetMetricWithLabelValues(values...); err == nil {
			_ = child.Write(&sample)
			vector.DeleteLabelValues(values...)
		}
		return &sample
	}
	// A collector that reads objects fails here, since the caches have not started.
	isMuted = true
	defer func() { isMuted = false }()
	for _, collected := range drain(collector.Collect) {
		if collected.Desc().String() == desc.String() {
			_ = collected.Write(&sample)
		}
	}
	return &sample
}

func drain[T any](send func(chan<- T)) (all []T) {
	channel := make(chan T, 16)
	go func() {
		defer close(channel)
		send(channel)
	}()
	for item := range channel {
		all = append(all, item)
	}
	return all
}
