package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const (
	controllerRuntime = "sigs.k8s.io/controller-runtime"
	clientGo          = "k8s.io/client-go"
)

var (
	supportedVersions = []string{"v0.23", "v0.24", "v0.25"}
	wasmTarget        = []string{"GOOS=wasip1", "GOARCH=wasm", "CGO_ENABLED=0"}
)

// goPackage is what `go list` says.
type goPackage struct {
	ImportPath, Name, Dir      string
	Standard                   bool
	GoFiles, CgoFiles, Imports []string
	Module                     *goModule
}

type goModule struct {
	Path, Version, Dir string
	Main               bool
	Replace            *goModule
}

func (b *build) goCommand(environment []string, arguments ...string) ([]byte, error) {
	command := exec.Command("go", arguments...)
	command.Dir, command.Env, command.Stderr = b.root, append(os.Environ(), environment...), os.Stderr
	output, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s failed: %w", arguments[0], err)
	}
	return output, nil
}

// flags returns what every command needs to see the overlay and the right files of the SDK.
func (b *build) flags() ([]string, error) {
	path := filepath.Join(b.work, "overlay.json")
	text, err := json.Marshal(map[string]any{"Replace": b.overlay})
	if err != nil {
		return nil, err
	}
	flags := []string{"-overlay", path}
	if len(b.tags) > 0 {
		flags = append(flags, "-tags", strings.Join(b.tags, ","))
	}
	return flags, os.WriteFile(path, text, 0o600)
}

// list ignores broken packages, since the compiler explains those better.
func (b *build) list(environment []string, arguments ...string) (packages []goPackage, err error) {
	flags, err := b.flags()
	if err != nil {
		return nil, err
	}
	const fields = "-json=ImportPath,Name,Dir,Standard,GoFiles,CgoFiles,Imports,Module"
	output, err := b.goCommand(environment, slices.Concat([]string{"list", "-e", "-buildvcs=false", fields}, flags, arguments)...)
	for decoder := json.NewDecoder(bytes.NewReader(output)); err == nil && decoder.More(); {
		packages = append(packages, goPackage{})
		err = decoder.Decode(&packages[len(packages)-1])
	}
	return packages, err
}

// findMain prefers the places where kubebuilder puts main.go.
func (b *build) findMain(given string) (goPackage, error) {
	pattern := "./..."
	if given != "" {
		pattern = "./" + filepath.Clean(given)
	}
	packages, err := b.list(nil, pattern)
	if err != nil {
		return goPackage{}, err
	}
	packages = slices.DeleteFunc(packages, func(p goPackage) bool { return p.Name != "main" })
	var folders []string
	for _, p := range packages {
		folder, _ := filepath.Rel(b.root, p.Dir)
		if len(packages) == 1 || folder == "." || folder == "cmd" {
			return p, nil
		}
		folders = append(folders, folder)
	}
	if len(folders) == 0 {
		return goPackage{}, fmt.Errorf("%s has no main package", pattern)
	}
	return goPackage{}, fmt.Errorf("the project has several main packages; choose one of %s with --main", strings.Join(folders, ", "))
}

func moduleOf(packages []goPackage, path string) *goModule {
	for _, p := range packages {
		if p.Module != nil && p.Module.Path == path {
			return p.Module
		}
	}
	return nil
}

func (b *build) checkVersion(packages []goPackage) error {
	module := moduleOf(packages, controllerRuntime)
	if module == nil {
		return fmt.Errorf("%s does not use %s, or that cannot be downloaded; `go build ./...` shows which", b.main.ImportPath, controllerRuntime)
	}
	version := module.Version
	if module.Replace != nil && module.Replace.Path == controllerRuntime {
		version = module.Replace.Version
	}
	position := slices.IndexFunc(supportedVersions, func(minor string) bool { return strings.HasPrefix(version, minor+".") })
	if position < 0 {
		return fmt.Errorf("the project uses controller-runtime %s, and this host builds with %s; change the version with `go get %s@%s`",
			version, strings.Join(supportedVersions, ", "), controllerRuntime, supportedVersions[len(supportedVersions)-1])
	}
	if supportedVersions[position] < "v0.25" {
		b.tags = append(b.tags, "before_controller_runtime_0_25")
	}
	return nil
}

// eachSource calls visit with the text of each Go file.
func eachSource(packages []goPackage, visit func(p goPackage, path string, text []byte) error) error {
	for _, p := range packages {
		for _, name := range p.GoFiles {
			path := filepath.Join(p.Dir, name)
			text, err := os.ReadFile(path)
			if err == nil {
				err = visit(p, path, text)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func where(packages []goPackage, keep func(goPackage) bool) []goPackage {
	return slices.DeleteFunc(slices.Clone(packages), func(p goPackage) bool { return p.Standard || p.Module == nil || !keep(p) })
}
