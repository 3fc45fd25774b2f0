// Package project holds what the build reads from a project and hands to the SDK in the component.
package project

import (
	"encoding/json"

	"davit.example/sdk/internal/kinds"
)

// Project is everything but the CRDs' schemas, which are large and which only the host reads.
type Project struct {
	CRDs        []CRD
	Permissions []Permission
	Webhooks    []Webhook
	// LeaveOut names the parts that cannot work in a component, and that the owner does without.
	LeaveOut []string
	// ManagedFields says whether the code reads metadata.managedFields.
	ManagedFields bool
}

// CRD is a custom resource in each of its versions.
type CRD struct {
	// Versions has the storage version first.
	Versions []kinds.Kind
}

// Permission is as in the declaration.
type Permission struct {
	Group       string   `json:"group"`
	Resource    string   `json:"resource"`
	Subresource string   `json:"subresource,omitempty"`
	Verbs       []string `json:"verbs"`
	Names       []string `json:"names,omitempty"`
	Namespaces  []string `json:"namespaces,omitempty"`
}

// Webhook is an admission webhook, with the path at which the code registers its handler.
type Webhook struct {
	Path     string
	Settings WebhookSettings
	Rules    []Rule
}

// WebhookSettings are the fields of a webhook's declaration that need no knowledge of kinds.
type WebhookSettings struct {
	Name              string          `json:"name"`
	Type              string          `json:"type"`
	ObjectSelector    string          `json:"objectSelector,omitempty"`
	NamespaceSelector string          `json:"namespaceSelector,omitempty"`
	MatchConditions   json.RawMessage `json:"matchConditions,omitempty"`
	FailurePolicy     string          `json:"failurePolicy,omitempty"`
	TimeoutSeconds    int             `json:"timeoutSeconds,omitempty"`
	Reinvoke          bool            `json:"reinvoke,omitempty"`
}

// Rule is a rule of a webhook configuration.
type Rule struct{ APIGroups, APIVersions, Resources, Operations []string }

// APIServerHost is the host of every rest.Config in a component. Requests to it go to the Davit host.
const APIServerHost = "kubernetes.davit.invalid"
