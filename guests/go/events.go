//go:build wasip1

package sdk

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/reference"

	"davit.example/sdk/internal/wit"
)

// The host's events have no annotations, action or related object, so both APIs drop those.
type (
	coreRecorder   struct{ scheme *runtime.Scheme }
	eventsRecorder struct{ scheme *runtime.Scheme }
)

func (r coreRecorder) Event(object runtime.Object, eventType, reason, message string) {
	subject, err := reference.GetReference(r.scheme, object)
	if err == nil {
		err = checkMayWrite(context.Background())
	}
	if err == nil {
		err = wit.Emit(wit.Subject{
			APIVersion: subject.APIVersion, Kind: subject.Kind,
			Namespace: subject.Namespace, Name: subject.Name, UID: string(subject.UID),
		}, eventType == corev1.EventTypeWarning, reason, message)
	}
	if err != nil {
		wit.Log(wit.LevelWarn, "an event was not recorded", wit.Pairs{"reason", reason, "error", err.Error()})
	}
}

func (r coreRecorder) Eventf(object runtime.Object, eventType, reason, format string, values ...any) {
	r.Event(object, eventType, reason, fmt.Sprintf(format, values...))
}

func (r coreRecorder) AnnotatedEventf(object runtime.Object, _ map[string]string, eventType, reason, format string, values ...any) {
	r.Eventf(object, eventType, reason, format, values...)
}

func (r eventsRecorder) Eventf(object, _ runtime.Object, eventType, reason, _, format string, values ...any) {
	coreRecorder(r).Eventf(object, eventType, reason, format, values...)
}

func (r eventsRecorder) AnnotatedEventf(object, _ runtime.Object, _ map[string]string, eventType, reason, _, format string, values ...any) {
	coreRecorder(r).Eventf(object, eventType, reason, format, values...)
}
