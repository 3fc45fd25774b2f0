//go:build wasip1 && !before_controller_runtime_0_25

package sdk

import "sigs.k8s.io/controller-runtime/pkg/recorder"

type eventRecorder = recorder.EventRecorder
