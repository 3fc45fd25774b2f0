package main

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"davit.example/sdk/internal/project"
)

// client-go links every API group that Kubernetes has had, through its scheme and its clientset.
// That is a third of a component, so the groups that an operator cannot use are taken out of both.
type apiGroup struct {
	// alias is the name of its import in both files, such as appsv1.
	alias string
	// folder is such as apps/v1.
	folder string
}

var (
	groupImport = regexp.MustCompile(`(\w+) "k8s\.io/api/(\w+/\w+)"`)
	accessor    = regexp.MustCompile(`\.([A-Z][a-zA-Z]*V\d\w*)\(\)`)
	stable      = regexp.MustCompile(`/v\d+$`)
)

func (b *build) trim(permissions []project.Permission) error {
	if slices.ContainsFunc(permissions, func(p project.Permission) bool { return p.Group == "*" }) {
		return nil
	}
	root := b.copyOf(clientGo)
	files := map[string][]byte{}
	for _, name := range []string{"kubernetes/scheme/register.go", "kubernetes/clientset.go"} {
		text, err := os.ReadFile(filepath.Join(root, name))
		if err != nil {
			return err
		}
		files[name] = text
	}
	var groups []apiGroup
	for _, match := range groupImport.FindAllSubmatch(files["kubernetes/scheme/register.go"], -1) {
		groups = append(groups, apiGroup{string(match[1]), string(match[2])})
	}
	removeGroups := func(unused []apiGroup) error {
		for name, text := range files {
			trimmed, err := withoutGroups(text, unused)
			if err == nil {
				err = os.WriteFile(filepath.Join(root, name), trimmed, 0o600)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}

	// It imports the informers of all groups, and leader election is the host's.
	if err := os.RemoveAll(filepath.Join(root, "tools/leaderelection/leasecandidate.go")); err != nil {
		return err
	}
	// With no group in the two files, whatever is still imported is needed by other code.
	if err := removeGroups(groups); err != nil {
		return err
	}
	used, err := b.usedGroups()
	if err != nil {
		return err
	}
	return removeGroups(slices.DeleteFunc(groups, func(group apiGroup) bool {
		return used[group.alias] || used[group.folder] || isInRole(filepath.Dir(group.folder), permissions) && stable.MatchString(group.folder)
	}))
}

// usedGroups returns the folders that are imported, and the aliases that are called on a clientset.
func (b *build) usedGroups() (map[string]bool, error) {
	packages, err := b.list(wasmTarget, "-deps", b.main.ImportPath)
	if err != nil {
		return nil, err
	}
	used := map[string]bool{}
	for _, p := range packages {
		used[strings.TrimPrefix(p.ImportPath, "k8s.io/api/")] = true
	}
	callers := where(packages, func(p goPackage) bool {
		return !strings.HasPrefix(p.ImportPath, "k8s.io/api") || p.Module.Path == "k8s.io/apiserver"
	})
	for i := range callers {
		callers[i].GoFiles = slices.DeleteFunc(callers[i].GoFiles, func(name string) bool { return name == "davit_entry.go" })
	}
	return used, eachSource(callers, func(p goPackage, _ string, text []byte) error {
		if p.Module.Main || slices.ContainsFunc(p.Imports, func(path string) bool { return strings.HasPrefix(path, "k8s.io/") }) {
			for _, match := range accessor.FindAllSubmatch(text, -1) {
				used[strings.ToLower(string(match[1]))] = true
			}
		}
		return nil
	})
}

// isInRole is for code that decodes manifests through the scheme, without importing their types.
func isInRole(folder string, permissions []project.Permission) bool {
	return slices.ContainsFunc(permissions, func(p project.Permission) bool {
		first, _, _ := strings.Cut(p.Group, ".")
		return first == folder && (first == p.Group || strings.HasSuffix(p.Group, ".k8s.io"))
	})
}

// withoutGroups removes each import, field, method, element and statement that names a group.
func withoutGroups(text []byte, groups []apiGroup) ([]byte, error) {
	files := token.NewFileSet()
	file, err := parser.ParseFile(files, "", text, parser.SkipObjectResolution)
	if err != nil {
		return nil, fmt.Errorf("client-go cannot be read: %w", err)
	}
	namesGroup := func(node ast.Node) bool {
		for inner := range ast.Preorder(node) {
			name, _ := inner.(*ast.Ident)
			if name != nil && slices.ContainsFunc(groups, func(group apiGroup) bool { return group.alias == name.Name }) {
				return true
			}
		}
		return false
	}
	lines := bytes.SplitAfter(text, []byte("\n"))
	removeIfNamed := func(node ast.Node) {
		if namesGroup(node) {
			clear(lines[files.Position(node.Pos()).Line-1 : files.Position(node.End()).Line])
		}
	}
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.ImportSpec, *ast.Field:
			removeIfNamed(node)
		case *ast.AssignStmt:
			removeIfNamed(node)
		case *ast.CompositeLit:
			for _, element := range node.Elts {
				removeIfNamed(element)
			}
		case *ast.FuncDecl:
			if namesGroup(node.Type) {
				removeIfNamed(node)
			}
		}
	}
	return bytes.Join(lines, nil), nil
}
