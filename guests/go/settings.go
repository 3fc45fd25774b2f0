//go:build wasip1

package sdk

import (
	"fmt"
	"slices"
	"strings"

	strictjson "sigs.k8s.io/json"

	"davit.example/sdk/internal/kinds"
	"davit.example/sdk/internal/project"
)

// settings is the component's `config`. docs/go.md describes each field.
type settings struct {
	Parallel      bool         `json:"parallel"`
	Hosts         []string     `json:"hosts"`
	Kinds         []kinds.Kind `json:"kinds"`
	LeaveOut      []string     `json:"leaveOut"`
	ManagedFields bool         `json:"managedFields"`

	refusals []string
}

func (s *settings) read(config []byte, built project.Project) error {
	s.ManagedFields = built.ManagedFields
	unknown, err := strictjson.UnmarshalStrict(config, s)
	if len(unknown) > 0 {
		return fmt.Errorf("%w; it takes parallel, hosts, kinds, leaveOut and managedFields, "+
			"and the operator's own flags go in `args`", unknown[0])
	}
	s.LeaveOut = append(s.LeaveOut, built.LeaveOut...)
	return err
}

// refuse makes setup fail because of a part that cannot work, unless the owner has left it out.
func (s *settings) refuse(name, why string) {
	if slices.Contains(s.LeaveOut, name) {
		noteOnce("a part of the operator is left out", "part", name)
		return
	}
	s.refusals = append(s.refusals, fmt.Sprintf("%q: %s", name, why))
}

func (s *settings) refusal() error {
	if len(s.refusals) == 0 {
		return nil
	}
	slices.Sort(s.refusals)
	return fmt.Errorf("parts of the operator cannot work in a component. %s. To run without one, "+
		"add its name to `config.leaveOut`, or build with --leave-out NAME", strings.Join(slices.Compact(s.refusals), ". "))
}
