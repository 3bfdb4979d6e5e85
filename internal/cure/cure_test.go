package cure

import (
	"go/ast"
	"go/parser"
	"go/token"
	"regexp"
	"strconv"
	"testing"
)

func TestEveryCureHasAWordingWithNoGoName(t *testing.T) {
	file, err := parser.ParseFile(token.NewFileSet(), "cure.go", nil, 0)
	if err != nil {
		t.Fatal(err)
	}
	goName, checked := regexp.MustCompile(`[a-z][A-Z]|\(\)|\bNodes\b`), 0
	for node := range ast.Preorder(file) {
		if declaration, ok := node.(*ast.GenDecl); ok && declaration.Tok == token.CONST {
			for _, spec := range declaration.Specs {
				advice, _ := strconv.Unquote(spec.(*ast.ValueSpec).Values[0].(*ast.BasicLit).Value)
				if checked++; goName.MatchString(ForShell(advice)) {
					t.Errorf("the shell is told %q", ForShell(advice))
				}
			}
		}
	}
	if checked == 0 {
		t.Error("found no advice")
	}
}
