//go:build wasip1

package sdk

import (
	"math"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"

	"davit.example/sdk/internal/histogram"
	"davit.example/sdk/internal/wit"
)

// A series remembers what this instance has reported, since the host adds up all instances.
type series struct {
	name       string
	labels     []string
	value      float64
	buckets    []uint64
	isReported bool
	isPresent  bool
}

// reportIfDue reports after a call, unless that would take more than a twentieth of the time.
func (o *ownMetrics) reportIfDue() {
	if len(o.registered) > o.registeredInMain {
		noteOnce("a metric that is registered after the manager's start is left out", "fix", "register it in main or init")
	}
	if len(o.collectors) > 0 && !time.Now().Before(o.nextReport) {
		o.report()
	}
}

func (o *ownMetrics) report() {
	start := time.Now()
	for _, collector := range o.collectors {
		for _, collected := range drain(collector.Collect) {
			var sample dto.Metric
			declared := o.byDesc[fieldOf(collected.Desc(), "fqName").String()]
			if declared != nil && collected.Write(&sample) == nil {
				o.reportSample(declared, &sample)
			}
		}
	}
	for key, s := range o.series {
		if !s.isPresent {
			s.send(wit.Remove, 0)
			delete(o.series, key)
		}
		s.isPresent = false
	}
	o.nextReport = start.Add(20 * time.Since(start))
}

func (o *ownMetrics) reportSample(declared *metric, sample *dto.Metric) {
	value := sample.GetCounter().GetValue() + sample.GetGauge().GetValue() + sample.GetUntyped().GetValue()
	switch declared.Kind {
	case "counter":
		o.seriesOf(declared.Name, sample).growTo(value)
	case "gauge":
		o.seriesOf(declared.Name, sample).set(value)
	case "histogram":
		o.seriesOf(declared.Name, sample).observe(declared.Buckets, sample.GetHistogram())
	case "summary":
		o.seriesOf(declared.Name+"_sum", sample).growTo(sample.GetSummary().GetSampleSum())
		o.seriesOf(declared.Name+"_count", sample).growTo(float64(sample.GetSummary().GetSampleCount()))
	}
}

func (o *ownMetrics) seriesOf(name string, sample *dto.Metric) *series {
	labels := make([]string, len(sample.Label))
	for i, pair := range sample.Label {
		labels[i] = pair.GetValue()
	}
	key := name + "\xff" + strings.Join(labels, "\xff")
	if o.series[key] == nil {
		o.series[key] = &series{name: name, labels: labels}
	}
	o.series[key].isPresent = true
	return o.series[key]
}

func (s *series) send(change wit.MetricChange, value float64) {
	s.isReported = true
	if err := wit.ChangeMetric(change, s.name, s.labels, value); err != nil {
		noteOnce("a metric was refused: "+err.Error(), "metric", s.name)
	}
}

func (s *series) growTo(value float64) {
	// A counter falls only if it was deleted and made again.
	if value < s.value {
		s.value = 0
	}
	if value != s.value || !s.isReported {
		s.send(wit.Add, value-s.value)
	}
	s.value = value
}

func (s *series) set(value float64) {
	// An instance that only answers webhooks must not undo a reconciler's value with its own zero.
	if math.Float64bits(value) != math.Float64bits(s.value) || !s.isReported && guest.manager.isElected {
		s.send(wit.Set, value)
	}
	s.value = value
}

func (s *series) observe(bounds []float64, sample *dto.Histogram) {
	if len(sample.GetBucket()) != len(bounds) {
		noteOnce("a histogram is not reported, since its buckets have changed", "metric", s.name)
		return
	}
	counts, below := make([]uint64, 0, len(bounds)+1), uint64(0)
	for _, bucket := range sample.GetBucket() {
		counts, below = append(counts, bucket.GetCumulativeCount()-below), bucket.GetCumulativeCount()
	}
	counts = append(counts, sample.GetSampleCount()-below)
	added := make([]uint64, len(counts))
	for i, count := range counts {
		if added[i] = count; s.buckets != nil {
			added[i] -= min(count, s.buckets[i])
		}
	}
	for _, value := range histogram.Observations(bounds, added, sample.GetSampleSum()-s.value) {
		s.send(wit.Observe, value)
	}
	s.buckets, s.value = counts, sample.GetSampleSum()
}
