package main

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestGreetsOnce(t *testing.T) {
	configMap := &corev1.ConfigMap{Data: map[string]string{"name": "world"}}
	if !greet(configMap) || !strings.Contains(configMap.Data["greeting"], "world") {
		t.Fatalf("no greeting in %v", configMap.Data)
	}
	if greet(configMap) {
		t.Fatal("the second call has changed the object again")
	}
}
