package main

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"davit.example/sdk/internal/project"
)

const protobuf = "google.golang.org/protobuf"

// A patch changes one file of a dependency, for this build alone.
type patch struct {
	// module is empty for the standard library.
	module, file string
	// edit returns the new text, or the old one if the file is not as expected.
	edit func(text string) string
}

// returnEarly starts a function with a return. The compiler and the linker then drop the rest.
func returnEarly(signature, values string) func(string) string {
	return func(text string) string {
		start := strings.Index(text, "\n"+signature)
		if start < 0 {
			return text
		}
		body := start + strings.Index(text[start:], "{\n") + 1
		return text[:body] + " if true { return " + values + " };" + text[body:]
	}
}

func replace(old, new string) func(string) string {
	return func(text string) string { return strings.Replace(text, old, new, 1) }
}

func write(text string) func(string) string { return func(string) string { return text } }

const noSockets = `nil, davitError("a Davit component has no sockets; only HTTP through net/http reaches the outside")`

const davitError = "\ntype davitError string\nfunc (e davitError) Error() string { return string(e) }\n"

// The host limits the rate of calls, and takes only JSON.
var restConfig = fmt.Sprintf(`&Config{Host: "http://%s", QPS: -1,
	ContentConfig: ContentConfig{ContentType: "application/json", AcceptContentTypes: "application/json"}}, nil`, project.APIServerHost)

var patches = []patch{
	{"", "net/http/roundtrip.go", returnEarly("func (t *Transport) RoundTrip(", "davitRoundTrip(req)")},
	{"", "net/http/davit.go", write(`package http
import _ "unsafe"
//go:linkname davitRoundTrip ` + sdkModule + `.roundTrip
func davitRoundTrip(*Request) (*Response, error)
`)},
	{"", "net/dial.go", func(text string) string {
		for _, function := range []string{"(d *Dialer) DialContext(", "(lc *ListenConfig) Listen(", "(lc *ListenConfig) ListenPacket("} {
			text = returnEarly("func "+function, noSockets)(text)
		}
		return text
	}},
	{"", "net/davit.go", write("package net" + davitError)},
	{"", "os/exec/exec.go", returnEarly("func (c *Cmd) Start(", `davitError("a Davit component cannot run programs")`)},
	{"", "os/exec/davit.go", write("package exec" + davitError)},
	// A path outside every open folder gives EBADF, and operators test for a missing file.
	{"", "syscall/tables_wasip1.go", replace("case ENOENT:", "case ENOENT, EBADF:")},

	{clientGo, "rest/config.go", returnEarly("func InClusterConfig(", restConfig)},
	{controllerRuntime, "pkg/client/config/config.go", returnEarly("func GetConfigWithContext(", "rest.InClusterConfig()")},
	{controllerRuntime, "pkg/manager/signals/signal.go", returnEarly("func SetupSignalHandler(", "context.Background()")},
	{controllerRuntime, "pkg/manager/manager.go", returnEarly("func New(", "davitNewManager(config, options)")},
	{controllerRuntime, "pkg/manager/davit.go", write(`package manager
import ( _ "unsafe"; "k8s.io/client-go/rest" )
//go:linkname davitNewManager ` + sdkModule + `.newManager
func davitNewManager(*rest.Config, Options) (Manager, error)
`)},
	// The wrapper would hide from the SDK that the host can queue owners by itself.
	{controllerRuntime, "pkg/handler/enqueue_owner.go", replace("return WithLowPriorityWhenUnchanged(e)", "return e")},
	// The host guards its metrics itself, and this file's imports would add 45 MiB.
	{controllerRuntime, "pkg/metrics/filters/filters.go", write(`package filters
import ( "net/http"; "k8s.io/client-go/rest"; "sigs.k8s.io/controller-runtime/pkg/metrics/server" )
func WithAuthenticationAndAuthorization(*rest.Config, *http.Client) (server.Filter, error) { return nil, nil }
`)},
	// In older versions, this call turns off the linker's removal of unused methods.
	{protobuf, "internal/descfmt/stringer.go", replace(`rv.MethodByName("Methods")`, `reflect.ValueOf(t.Methods)`)},
}

func (b *build) patch(packages []goPackage) error {
	folders := map[string]string{}
	for _, module := range []string{controllerRuntime, clientGo, protobuf} {
		found := moduleOf(packages, module)
		if found == nil {
			return fmt.Errorf("%s cannot be found; run `go mod tidy`", module)
		}
		folders[module] = b.copyOf(module)
		if err := copyModule(found.Dir, folders[module]); err != nil {
			return err
		}
		// A relative path, since it ends up in the component.
		if _, err := b.goCommand(nil, "work", "edit", "-replace", module+"=./"+path.Base(module)); err != nil {
			return err
		}
	}
	goRoot, err := b.patchableGoRoot()
	if err != nil {
		return err
	}
	folders[""] = filepath.Join(goRoot, "src")
	for _, p := range patches {
		file := filepath.Join(folders[p.module], p.file)
		old, err := os.ReadFile(file)
		if err != nil && !os.IsNotExist(err) {
			return err
		}
		text := p.edit(string(old))
		switch {
		case text == string(old) && p.module == protobuf:
			// Only the size suffers.
		case text == string(old):
			err = fmt.Errorf("%s is not as this host expects; use another version of it, or a newer host", path.Join(p.module, p.file))
		case p.module == "":
			err = b.addToOverlay(file, text)
		default:
			err = os.WriteFile(file, []byte(text), 0o600)
		}
		if err != nil && !os.IsNotExist(err) {
			return err
		}
	}
	return nil
}

func (b *build) copyOf(module string) string { return filepath.Join(b.work, path.Base(module)) }

// patchableGoRoot copies a toolchain that Go has downloaded, since an overlay cannot change a file
// of the module cache.
func (b *build) patchableGoRoot() (string, error) {
	output, err := b.goCommand(nil, "env", "GOROOT", "GOMODCACHE")
	goRoot, moduleCache, _ := strings.Cut(strings.TrimSpace(string(output)), "\n")
	if err != nil || !strings.HasPrefix(goRoot, moduleCache+string(filepath.Separator)) {
		return goRoot, err
	}
	copied := filepath.Join(b.work, "toolchain")
	for name, value := range map[string]string{
		"GOROOT": copied, "GOTOOLCHAIN": "local",
		"PATH": filepath.Join(copied, "bin") + string(filepath.ListSeparator) + os.Getenv("PATH"),
	} {
		if err := os.Setenv(name, value); err != nil {
			return "", err
		}
	}
	return copied, copyModule(goRoot, copied)
}

// copyModule leaves out tests, and makes the copy writable.
func copyModule(from, to string) error {
	return filepath.WalkDir(from+string(filepath.Separator), func(source string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target := filepath.Join(to, strings.TrimPrefix(source, from))
		switch {
		case entry.IsDir() && (entry.Name() == "testdata" || entry.Name() == ".git"):
			return fs.SkipDir
		case entry.IsDir():
			return os.MkdirAll(target, 0o700)
		case strings.HasSuffix(source, "_test.go") || !entry.Type().IsRegular():
			return nil
		}
		content, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		return os.WriteFile(target, content, 0o700)
	})
}
