//go:build wasip1

package sdk

import (
	"encoding/json"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/conversion"

	"davit.example/sdk/internal/wit"
)

const conversionPath = "/convert"

// declareConversions returns the CRDs that have a hub or a converter, if main serves conversions.
func (m *hostManager) declareConversions() (declared []conversionDeclaration) {
	if m.webhooks.handlers[conversionPath] == nil {
		return nil
	}
	for _, crd := range guest.project.CRDs {
		found := conversionDeclaration{Resource: crd.Versions[0]}
		_, isConverted := m.converters.GetConverter(gvkOf(found.Resource).GroupKind())
		for _, kind := range crd.Versions {
			found.Versions = append(found.Versions, kind.Version)
			object, _ := m.options.Scheme.New(gvkOf(kind))
			if _, isHub := object.(conversion.Hub); isHub {
				found.Resource, isConverted = kind, true
			}
		}
		if isConverted && len(found.Versions) > 1 {
			declared = append(declared, found)
		}
	}
	return declared
}

func (o *operator) Convert(call wit.Call, object, apiVersion string) ([]byte, error) {
	ctx, end := beginCall(call, false)
	defer end()
	var review struct {
		Response struct {
			ConvertedObjects []json.RawMessage
			Result           metav1.Status
		}
	}
	body := fmt.Sprintf(`{"apiVersion":"apiextensions.k8s.io/v1","kind":"ConversionReview",`+
		`"request":{"desiredAPIVersion":%q,"objects":[%s]}}`, apiVersion, object)
	if err := o.manager.webhooks.post(ctx, conversionPath, body, &review); err != nil {
		return nil, err
	}
	if response := review.Response; response.Result.Status != metav1.StatusSuccess || len(response.ConvertedObjects) != 1 {
		return nil, errors.New(response.Result.Message)
	}
	return review.Response.ConvertedObjects[0], nil
}
