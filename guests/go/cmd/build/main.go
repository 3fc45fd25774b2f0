// Command build compiles a controller-runtime project into a core Wasm module, for `host build`.
//
// It runs in a Go workspace of the project and the SDK, in a temporary folder. Everything that it
// writes goes into that folder.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"davit.example/sdk/internal/project"
)

const sdkModule = "davit.example/sdk"

type build struct {
	// root is the project's folder, and work the workspace's.
	root, work string
	main       goPackage
	leaveOut   []string
	// overlay maps the files that the compiler looks for to those that it reads.
	overlay map[string]string
	tags    []string
}

func main() {
	b := build{overlay: map[string]string{}}
	if tags := userFlag("tags"); tags != "" {
		b.tags = append(b.tags, tags)
	}
	mainPackage := flag.String("main", "", "the main package")
	output := flag.String("output", "", "the module to write")
	flag.StringVar(&b.root, "project", "", "the project's folder")
	flag.Func("leave-out", "a part to do without", func(part string) error {
		b.leaveOut = append(b.leaveOut, part)
		return nil
	})
	flag.Parse()
	b.work = filepath.Dir(os.Getenv("GOWORK"))
	if err := b.run(*mainPackage, *output); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

// userFlag returns a value from GOFLAGS, which the same flag on a command line would replace.
func userFlag(name string) (value string) {
	for _, given := range strings.Fields(os.Getenv("GOFLAGS")) {
		if found, ok := strings.CutPrefix(strings.TrimLeft(given, "-"), name+"="); ok {
			value = found
		}
	}
	return value
}

func (b *build) run(mainPackage, output string) (err error) {
	if _, err := os.Stat(filepath.Join(b.root, "vendor", "modules.txt")); err == nil {
		fmt.Fprintln(os.Stderr, "warning: vendor/ is not used; the component is built from the modules that go.mod names")
	}
	if b.main, err = b.findMain(mainPackage); err != nil {
		return err
	}
	packages, err := b.list([]string{"CGO_ENABLED=1"}, "-deps", b.main.ImportPath)
	if err != nil {
		return err
	}
	if err := b.checkVersion(packages); err != nil {
		return err
	}
	if err := b.refuseUnsupported(packages); err != nil {
		return err
	}
	described, crds, err := b.readManifests()
	if err != nil {
		return err
	}
	described.LeaveOut = b.leaveOut
	if described.ManagedFields, err = readsManagedFields(packages); err != nil {
		return err
	}
	if err := b.addEntry(described, crds); err != nil {
		return err
	}
	if err := b.patch(packages); err != nil {
		return err
	}
	if err := b.trim(described.Permissions); err != nil {
		return err
	}
	flags, err := b.flags()
	if err != nil {
		return err
	}
	flags = slices.Concat([]string{"build", "-buildmode=c-shared", "-trimpath", "-buildvcs=false", "-ldflags=-s -w " + userFlag("ldflags")}, flags)
	_, err = b.goCommand(wasmTarget, append(flags, "-o", output, b.main.ImportPath)...)
	return err
}

// addEntry adds a file to the main package. A component is a library, so nothing else calls main.
func (b *build) addEntry(described project.Project, crds []any) error {
	projectJSON, err := json.Marshal(described)
	if err != nil {
		return err
	}
	crdsJSON, err := json.Marshal(crds)
	if err != nil {
		return err
	}
	return b.addToOverlay(filepath.Join(b.main.Dir, "davit_entry.go"), fmt.Sprintf(
		"package main\n\nimport davitSDK %q\n\nfunc init() { davitSDK.Run(main, %q, %q) }\n", sdkModule, projectJSON, crdsJSON))
}

func (b *build) addToOverlay(path, text string) error {
	b.overlay[path] = filepath.Join(b.work, fmt.Sprintf("overlay-%d.txt", len(b.overlay)))
	return os.WriteFile(b.overlay[path], []byte(text), 0o600)
}
