//go:build wasip1

// Package sdk runs a controller-runtime operator in a Davit host. `host build` links it in, and
// points manager.New and net/http at it, so an operator never imports it.
package sdk

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"runtime/debug"
	"strings"
	_ "time/tzdata" // A component has no files with time zones.

	"davit.example/sdk/internal/project"
	"davit.example/sdk/internal/wit"
)

// operator is the whole guest. An instance has one.
type operator struct {
	main        func()
	projectJSON string
	crdsJSON    string

	project       project.Project
	settings      settings
	hostNamespace string
	kinds         knownKinds
	manager       *hostManager
	// mainEnded gets nil when main reaches the manager's Start.
	mainEnded chan error
	isSetUp   bool
}

var guest operator

// Run makes the host's first call run main, up to the manager's Start.
func Run(main func(), projectJSON, crdsJSON string) {
	guest = operator{main: main, projectJSON: projectJSON, crdsJSON: crdsJSON, mainEnded: make(chan error)}
	wit.Exported = &guest
}

func (o *operator) Setup(environment wit.Environment) ([]byte, error) {
	tuneGarbageCollector(environment.MemoryLimit)
	if err := json.Unmarshal([]byte(o.projectJSON), &o.project); err != nil {
		return nil, err
	}
	if err := o.settings.read(environment.Config, o.project); err != nil {
		return nil, fmt.Errorf("`config` is not valid for a Go operator: %w", err)
	}
	o.hostNamespace, o.kinds = environment.HostNamespace, newKnownKinds(o.project, o.settings)
	decoded.limit = int(environment.MemoryLimit / 32)
	flag.CommandLine.SetOutput(&flagErrors{})
	go func() {
		defer wit.ExplainPanic()
		o.main()
		o.mainEnded <- errors.New("main returned without starting a manager")
	}()
	if err := <-o.mainEnded; err != nil {
		return nil, err
	}
	declaration, err := o.declare()
	o.isSetUp = true
	return declaration, err
}

// flagErrors keeps the first line of what the package flag prints before it exits. The rest is usage.
type flagErrors struct{ hasLine bool }

func (f *flagErrors) Write(text []byte) (int, error) {
	if !f.hasLine {
		f.hasLine = true
		wit.Panicking("main refuses its `args`: " + strings.TrimSpace(string(text)))
	}
	return len(text), nil
}

// The host stops an instance at its limit, so Go must collect well before that. The rest is for the
// program's data, and for fragmentation, since linear memory never shrinks.
func tuneGarbageCollector(limit uint64) {
	const programData = 24 << 20
	debug.SetMemoryLimit(int64(max(min(limit, 4<<30), 2*programData)-programData) * 3 / 4)
}
