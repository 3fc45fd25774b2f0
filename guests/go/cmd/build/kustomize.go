package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	jsonpatch "github.com/evanphx/json-patch/v5"
	"k8s.io/apimachinery/pkg/util/yaml"
)

type kustomizePatch struct {
	Path, Patch string
	Target      struct{ Kind string }
}

// kustomized applies the patches of a folder's kustomization to a webhook configuration. Projects
// keep their selectors there, and a webhook without its selector could get every Pod of a cluster.
func kustomized(folder, kind string, configuration []byte) ([]byte, error) {
	var kustomization struct {
		Patches, PatchesJSON6902 []kustomizePatch
		PatchesStrategicMerge    []string
	}
	text, err := os.ReadFile(filepath.Join(folder, "kustomization.yaml"))
	if os.IsNotExist(err) {
		return configuration, nil
	} else if err == nil {
		err = yaml.Unmarshal(text, &kustomization)
	}
	if err != nil {
		return nil, fmt.Errorf("its kustomization.yaml: %w", err)
	}
	var merges []kustomizePatch
	for _, path := range kustomization.PatchesStrategicMerge {
		merges = append(merges, kustomizePatch{Path: path})
	}
	for _, patch := range slices.Concat(merges, kustomization.Patches, kustomization.PatchesJSON6902) {
		if patch.Target.Kind != "" && patch.Target.Kind != kind {
			continue
		}
		if text = []byte(patch.Patch); patch.Path != "" {
			text, err = os.ReadFile(filepath.Join(folder, patch.Path))
		}
		if err == nil {
			err = eachDocument(text, func(document []byte) (err error) {
				configuration, err = applyPatch(configuration, kind, document)
				return err
			})
		}
		if err != nil {
			return nil, fmt.Errorf("a patch of its kustomization.yaml cannot be applied: %w", err)
		}
	}
	return configuration, nil
}

// applyPatch takes a JSON patch, or a strategic merge, which matches webhooks by their names.
func applyPatch(configuration []byte, kind string, patch []byte) ([]byte, error) {
	if patch[0] == '[' {
		operations, err := jsonpatch.DecodePatch(patch)
		if err != nil {
			return nil, err
		}
		return operations.Apply(configuration)
	}
	var original, changes struct {
		Kind     string                       `json:"kind"`
		Webhooks []map[string]json.RawMessage `json:"webhooks"`
	}
	if err := json.Unmarshal(patch, &changes); err != nil || changes.Kind != kind {
		return configuration, err
	}
	if err := json.Unmarshal(configuration, &original); err != nil {
		return nil, err
	}
	for _, change := range changes.Webhooks {
		for i, webhook := range original.Webhooks {
			if string(webhook["name"]) != string(change["name"]) {
				continue
			}
			if change["$patch"] != nil {
				return nil, fmt.Errorf("$patch in the webhook %s is not supported; write a JSON patch", change["name"])
			}
			for name, value := range change {
				original.Webhooks[i][name] = merged(webhook[name], value)
			}
		}
	}
	return json.Marshal(original)
}

// merged merges two objects. Any other value is replaced.
func merged(old, new json.RawMessage) json.RawMessage {
	if both, err := jsonpatch.MergePatch(old, new); err == nil && new[0] == '{' {
		return both
	}
	return new
}
