package main

import (
	"encoding/json"

	"fmt"
	"maps"

	"regexp"
	"slices"
	"strings"

	"davit.example/sdk/internal/project"
)

type webhookManifest struct {
	Name                              string
	ClientConfig                      struct{ Service struct{ Path string } }
	Rules                             []project.Rule
	ObjectSelector, NamespaceSelector labelSelector
	MatchConditions                   json.RawMessage
	FailurePolicy, ReinvocationPolicy string
	TimeoutSeconds                    int
}

type labelSelector struct {
	MatchLabels      map[string]string
	MatchExpressions []struct {
		Key, Operator string
		Values        []string
	}
}

func (s labelSelector) String() string {
	var terms []string
	for _, key := range slices.Sorted(maps.Keys(s.MatchLabels)) {
		terms = append(terms, key+"="+s.MatchLabels[key])
	}
	for _, term := range s.MatchExpressions {
		switch term.Operator {
		case "Exists":
			terms = append(terms, term.Key)
		case "DoesNotExist":
			terms = append(terms, "!"+term.Key)
		default:
			terms = append(terms, fmt.Sprintf("%s %s (%s)", term.Key, strings.ToLower(term.Operator), strings.Join(term.Values, ",")))
		}
	}
	return strings.Join(terms, ",")
}

var notInLabel = regexp.MustCompile(`[^a-z0-9]+`)

func addWebhooks(described *project.Project, configuration manifest) error {
	for _, webhook := range configuration.Webhooks {
		if webhook.ClientConfig.Service.Path == "" {
			return fmt.Errorf("the webhook %s has no clientConfig.service.path", webhook.Name)
		}
		// The host needs a DNS label, which mutating and validating webhooks do not share.
		name := notInLabel.ReplaceAllString(strings.ToLower(strings.TrimSuffix(webhook.Name, ".kb.io")), "-")
		name = strings.Trim(name[:min(len(name), 58)], "-")
		if slices.ContainsFunc(described.Webhooks, func(other project.Webhook) bool { return other.Settings.Name == name }) {
			name = fmt.Sprint(name, "-", len(described.Webhooks))
		}
		described.Webhooks = append(described.Webhooks, project.Webhook{
			Path:  webhook.ClientConfig.Service.Path,
			Rules: webhook.Rules,
			Settings: project.WebhookSettings{
				Name:              name,
				Type:              strings.ToLower(strings.TrimSuffix(configuration.Kind, "WebhookConfiguration")),
				ObjectSelector:    webhook.ObjectSelector.String(),
				NamespaceSelector: webhook.NamespaceSelector.String(),
				MatchConditions:   webhook.MatchConditions,
				FailurePolicy:     webhook.FailurePolicy,
				TimeoutSeconds:    webhook.TimeoutSeconds,
				Reinvoke:          webhook.ReinvocationPolicy == "IfNeeded",
			},
		})
	}
	return nil
}
