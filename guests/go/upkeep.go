//go:build wasip1

package sdk

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/healthz"

	"davit.example/sdk/internal/wit"
)

const (
	upkeepName     = "upkeep"
	upkeepInterval = 10 * time.Second
)

// upkeep is a controller of the SDK's own. Probes and scrapes never call a guest, so it runs the
// health checks and reports the metrics. It also has the event handlers of no other controller.
type upkeep struct {
	checks   []healthCheck
	handlers eventHandlers
}

type healthCheck struct {
	Name  string `json:"name"`
	Probe string `json:"probe"`
	run   healthz.Checker
}

func (u *upkeep) addCheck(name, probe string, run healthz.Checker) error {
	if guest.isSetUp {
		return errors.New("unable to add new checker because the manager has started")
	}
	// It cannot fail, and a liveness check would need a grant.
	if nameOf(run) == nameOf(healthz.Ping) {
		return nil
	}
	check := healthCheck{plainName(name), probe, run}
	for slices.ContainsFunc(u.checks, func(other healthCheck) bool { return other.Name == check.Name }) {
		check.Name += "-" + probe
	}
	u.checks = append(u.checks, check)
	return nil
}

func (u *upkeep) sync(ctx context.Context) wit.Outcome {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "/", nil)
	for _, check := range u.checks {
		if err == nil {
			err = wit.ReportHealth(check.Name, check.run(request))
		}
	}
	if err != nil {
		return wit.Outcome{Kind: wit.Failed, Message: err.Error()}
	}
	guest.manager.metrics.report()
	return wit.Outcome{Kind: wit.AgainAfter, Delay: upkeepInterval}
}
