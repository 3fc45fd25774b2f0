package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The functions that cannot work in a component, by package and the start of their names.
var unsupportedCalls = []struct{ part, importPath, prefix string }{
	{"exec", "os/exec", "Command"},
	{"exec", "os", "StartProcess"},
	{"sockets", "net", "Dial"},
	{"sockets", "net", "Listen"},
	{"sockets", "net", "Lookup"},
	{"sockets", "crypto/tls", "Dial"},
	{"sockets", "crypto/tls", "Listen"},
	{"sockets", "database/sql", "Open"},
	{"sockets", "google.golang.org/grpc", "Dial"},
	{"sockets", "google.golang.org/grpc", "NewClient"},
}

var consequences = map[string]string{
	"cgo":     "a component cannot contain C. With --leave-out cgo, it is built without these files",
	"exec":    "a component cannot run programs. With --leave-out exec, these calls return an error",
	"sockets": "a component has no sockets, only outbound HTTP. With --leave-out sockets, these calls return an error",
}

// refuseUnsupported looks for calls only in the project's own code. Libraries have many that an
// operator never makes, and one that it does make returns an error which says why.
func (b *build) refuseUnsupported(packages []goPackage) error {
	places := map[string][]string{}
	for _, p := range where(packages, func(p goPackage) bool { return len(p.CgoFiles) > 0 }) {
		places["cgo"] = append(places["cgo"], path.Join(p.ImportPath, p.CgoFiles[0]))
	}
	own := where(packages, func(p goPackage) bool { return p.Module.Main })
	err := eachSource(own, func(_ goPackage, file string, text []byte) error {
		name, _ := filepath.Rel(b.root, file)
		findUnsupportedCalls(name, text, places)
		return nil
	})
	for _, part := range []string{"cgo", "exec", "sockets"} {
		if found := places[part]; len(found) > 0 && !slices.Contains(b.leaveOut, part) {
			err = errors.Join(err, fmt.Errorf("%s:\n  %s", consequences[part], strings.Join(found, "\n  ")))
		}
	}
	return err
}

func findUnsupportedCalls(name string, text []byte, places map[string][]string) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, name, text, parser.SkipObjectResolution)
	if err != nil {
		return // The compiler explains that better.
	}
	imported := map[string]string{}
	for _, spec := range file.Imports {
		importPath, _ := strconv.Unquote(spec.Path.Value)
		if spec.Name != nil {
			imported[spec.Name.Name] = importPath
		} else {
			imported[path.Base(importPath)] = importPath
		}
	}
	for node := range ast.Preorder(file) {
		call, _ := node.(*ast.CallExpr)
		if call == nil {
			continue
		}
		function, _ := call.Fun.(*ast.SelectorExpr)
		if function == nil {
			continue
		}
		// As a function of net/http or a method of its Server, whose type is not known here.
		if strings.HasPrefix(function.Sel.Name, "ListenAndServe") {
			places["sockets"] = append(places["sockets"], fmt.Sprintf("%s: %s", files.Position(call.Pos()), function.Sel.Name))
		}
		owner, _ := function.X.(*ast.Ident)
		for _, known := range unsupportedCalls {
			if owner != nil && imported[owner.Name] == known.importPath && strings.HasPrefix(function.Sel.Name, known.prefix) {
				places[known.part] = append(places[known.part], fmt.Sprintf("%s: %s.%s", files.Position(call.Pos()), owner.Name, function.Sel.Name))
			}
		}
	}
}

var (
	managedFieldsUse = regexp.MustCompile(`\.GetManagedFields\(\)|range \S+\.ManagedFields\b|\.ManagedFields[\[),]`)
	extraction       = regexp.MustCompile(`\.Extract[A-Z]\w*\(`)
)

// readsManagedFields says whether the caches must keep managedFields, which doubles their size.
func readsManagedFields(packages []goPackage) (found bool, err error) {
	others := where(packages, func(p goPackage) bool {
		return !strings.HasPrefix(p.ImportPath, "k8s.io/") && p.Module.Path != controllerRuntime
	})
	err = eachSource(others, func(p goPackage, _ string, text []byte) error {
		imports := strings.Join(p.Imports, " ")
		found = found || strings.Contains(imports, "k8s.io/") && managedFieldsUse.Match(text) ||
			strings.Contains(imports, "applyconfiguration") && extraction.Match(text)
		return nil
	})
	return found, err
}
