//go:build wasip1

package sdk

import (
	"context"
	"errors"
	"runtime/pprof"
	"unsafe"

	"davit.example/sdk/internal/wit"
)

// A call is one run of an export. Goroutines and timers stop between calls and go on in the next,
// where a write would pass as that key's. So a write must show which call it comes from.
type call struct {
	// labels are profiler labels, which a goroutine inherits from the one that starts it.
	labels    unsafe.Pointer
	hasCaches bool
}

type callKey struct{}

var currentCall *call

var errLeftOver = errors.New("a write must come from the running reconcile, from a goroutine that it started, " +
	"or with its context; for later work, use RequeueAfter")

//go:linkname goroutineLabels runtime/pprof.runtime_getProfLabel
func goroutineLabels() unsafe.Pointer

// beginCall returns the call's context, and the function that ends the call.
func beginCall(from wit.Call, hasCaches bool) (context.Context, func()) {
	pprof.SetGoroutineLabels(pprof.WithLabels(context.Background(), pprof.Labels("call", from.Name)))
	currentCall = &call{goroutineLabels(), hasCaches}
	ctx := context.WithValue(guest.manager.baseContext, callKey{}, currentCall)
	ctx, cancel := context.WithTimeout(ctx, from.TimeLeft)
	reportNotes()
	return ctx, func() {
		cancel()
		guest.manager.metrics.reportIfDue()
		currentCall = nil
	}
}

// checkMayWrite refuses a write that belongs to another call than the current one.
func checkMayWrite(ctx context.Context) error {
	owner, hasOwner := ctx.Value(callKey{}).(*call)
	switch {
	case !guest.isSetUp:
		return errors.New("main cannot write before the manager starts; move the write into a reconciler")
	case currentCall != nil && (owner == currentCall || !hasOwner && goroutineLabels() == currentCall.labels):
		return nil
	}
	wit.Log(wit.LevelWarn, "a write was refused", wit.Pairs{"error", errLeftOver.Error()})
	return errLeftOver
}
