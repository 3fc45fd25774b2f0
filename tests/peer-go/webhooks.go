package main

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// configMaps has the two webhooks of the guest misbehave.
type configMaps struct{}

func (configMaps) Default(_ context.Context, object *corev1.ConfigMap) error {
	if object.Annotations == nil {
		object.Annotations = map[string]string{}
	}
	object.Annotations["davit.example/admitted-by"] = "controller-runtime"
	return nil
}

func (configMaps) ValidateCreate(_ context.Context, object *corev1.ConfigMap) (admission.Warnings, error) {
	switch object.Data["admit"] {
	case "deny":
		return nil, errors.New("told to deny")
	case "warn":
		return admission.Warnings{"told to warn"}, nil
	}
	return nil, nil
}

func (c configMaps) ValidateUpdate(ctx context.Context, _, object *corev1.ConfigMap) (admission.Warnings, error) {
	return c.ValidateCreate(ctx, object)
}

func (configMaps) ValidateDelete(context.Context, *corev1.ConfigMap) (admission.Warnings, error) {
	return nil, nil
}

func serveWebhooks(scheme *runtime.Scheme, port int, certDir string) error {
	server := webhook.NewServer(webhook.Options{Host: "127.0.0.1", Port: port, CertDir: certDir})
	server.Register("/mutate/misbehave/stamp", admission.WithDefaulter[*corev1.ConfigMap](scheme, configMaps{}))
	server.Register("/validate/misbehave/obey", admission.WithValidator[*corev1.ConfigMap](scheme, configMaps{}))
	return server.Start(context.Background())
}
