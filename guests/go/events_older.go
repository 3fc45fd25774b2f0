//go:build wasip1 && before_controller_runtime_0_25

package sdk

import "k8s.io/client-go/tools/events"

type eventRecorder = events.EventRecorder
