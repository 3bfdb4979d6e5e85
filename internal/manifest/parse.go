package manifest

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	yamlnode "go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/yaml"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// MaxSize is the size that a file may have once its YAML aliases are expanded. If the file is
// already larger than that, its aliases may add up to MaxSize bytes.
const MaxSize = 32 << 20

// maxDepth bounds lists within lists, because each level is parsed again.
const maxDepth = 4

// An Object is one object of a file, not decoded yet.
type Object struct {
	metav1.TypeMeta
	// Origin names the file and the place in it.
	Origin string
	// Text is YAML or JSON.
	Text []byte
}

// Blame returns err prefixed with the object's origin.
func (o Object) Blame(err error) error {
	hint := ""
	if bytes.Contains(o.Text, []byte("{{")) {
		hint = `; if the file is a template, render it first, as with "helm template"`
	}
	return fmt.Errorf("%s: %w%s", o.Origin, printable.Error(err), hint)
}

// Parse returns the objects in a file, of every kind. A list that may hold one of the wanted kinds
// is replaced by its items. Parse fails if an object of a wanted kind would otherwise be lost, as
// when a "---" is missing.
func Parse(name string, content []byte, wanted ...string) ([]Object, error) {
	name = printable.Name(name)
	content, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), content)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	p := parser{wanted: wanted, room: MaxSize - len(content)}
	if p.room < 0 {
		p.room = MaxSize
	}
	documents, err := split(content)
	for i, text := range documents {
		if err := p.add(Object{Origin: fmt.Sprintf("%s, document %d", name, i+1), Text: text}, 0); err != nil {
			return nil, err
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("%s, document %d: %w", name, len(documents)+1, printable.Error(err))
	}
	return p.objects, nil
}

// split splits content into JSON values, or else into YAML documents. It also returns the error
// that ended the reading, which is io.EOF if all went well.
func split(content []byte) ([][]byte, error) {
	stream := json.NewDecoder(bytes.NewReader(content))
	values, err := readAll(func() ([]byte, error) {
		var value json.RawMessage
		err := stream.Decode(&value)
		return value, err
	})
	if errors.Is(err, io.EOF) {
		return values, err
	}
	// YAML treats a lone CR as a line break, but Kubernetes' document splitter does not.
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(content))
	return readAll(utilyaml.NewYAMLReader(bufio.NewReader(strings.NewReader(text))).Read)
}

func readAll(next func() ([]byte, error)) (all [][]byte, err error) {
	for {
		text, err := next()
		if err != nil {
			return all, err
		}
		all = append(all, text)
	}
}

type parser struct {
	wanted []string
	// room is how many more bytes the file's aliases may add.
	room    int
	objects []Object
}

// add adds an object, or the items of a list. An item arrives with the type that its list implies,
// if any, so its own text may leave the type out.
func (p *parser) add(o Object, depth int) error {
	root, err := p.tree(o.Text)
	var list struct{ Items []json.RawMessage }
	var itemType metav1.TypeMeta
	switch {
	case err != nil, root.ShortTag() == "!!null":
	case depth > maxDepth:
		err = fmt.Errorf("lists are nested more than %d deep", maxDepth)
	case root.Kind == yamlnode.SequenceNode:
		err = yaml.Unmarshal(o.Text, &list.Items)
	case root.Kind != yamlnode.MappingNode:
		err = fmt.Errorf("expected a Kubernetes object, but found %.60q", root.Value)
	default:
		if o.TypeMeta, err = p.typeOf(root, o); err != nil {
			break
		}
		if kind, isList := strings.CutSuffix(o.Kind, "List"); isList && p.wants(o.Kind) {
			itemType = metav1.TypeMeta{APIVersion: o.APIVersion, Kind: kind}
			err = yaml.Unmarshal(o.Text, &list)
		} else {
			p.objects = append(p.objects, o)
		}
	}
	if err != nil {
		return o.Blame(err)
	}
	for i, text := range list.Items {
		if err := p.add(Object{TypeMeta: itemType, Origin: fmt.Sprintf("%s: item %d", o.Origin, i+1), Text: text}, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) wants(kind string) bool {
	return kind == "List" || slices.Contains(p.wanted, strings.TrimSuffix(kind, "List"))
}

var errNoSeparator = errors.New(`is a "---" missing between two objects?`) //nolint:staticcheck // It asks a question.

// tree parses a document without expanding its aliases, to check what they would add.
func (p *parser) tree(text []byte) (*yamlnode.Node, error) {
	var document yamlnode.Node
	decoder := yamlnode.NewDecoder(bytes.NewReader(text))
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return &yamlnode.Node{}, nil
	} else if err != nil {
		return nil, err
	}
	// Kubernetes' YAML library would silently drop whatever follows the first document.
	if err := decoder.Decode(&yamlnode.Node{}); !errors.Is(err, io.EOF) {
		return nil, errNoSeparator
	}
	if p.measure(&document, map[*yamlnode.Node]int{}); p.room < 0 {
		return nil, fmt.Errorf("with its aliases expanded, the file is larger than the limit of %d MiB; use fewer aliases, or split it", MaxSize>>20)
	}
	return document.Content[0], nil
}

// measure returns a node's size with its aliases expanded, and subtracts the size of
// each alias from p.room.
func (p *parser) measure(node *yamlnode.Node, anchors map[*yamlnode.Node]int) int {
	if p.room < 0 {
		return 0
	}
	if node.Alias != nil {
		// If the anchor has no size yet, this alias is inside it, and would expand for ever.
		size := cmp.Or(anchors[node.Alias], MaxSize+1)
		p.room -= size
		return size
	}
	size := len(node.Value) + 1
	for _, child := range node.Content {
		size += p.measure(child, anchors)
	}
	if node.Anchor != "" {
		anchors[node] = size
	}
	return size
}

// typeOf returns an object's apiVersion and kind. If a key is repeated, the last value wins, as in
// kubectl. But if that would lose an object of a wanted kind, typeOf fails.
func (p *parser) typeOf(mapping *yamlnode.Node, o Object) (metav1.TypeMeta, error) {
	header, count, kinds := o.TypeMeta, map[string]int{}, sets.New[string]()
	for pair := range slices.Chunk(mapping.Content, 2) {
		var err error
		key := strings.ToLower(pair[0].Value)
		switch count[key]++; key {
		case "apiversion":
			err = pair[1].Decode(&header.APIVersion)
		case "kind":
			err = pair[1].Decode(&header.Kind)
			kinds.Insert(header.Kind)
		}
		if err != nil {
			return header, err
		}
	}
	if slices.ContainsFunc(kinds.UnsortedList(), p.wants) && (len(kinds) > 1 || count["kind"] > 1 && count["metadata"]+count["items"] > 1) {
		return header, errNoSeparator
	} else if count["<<"] == 0 {
		return header, nil
	}
	// A merge key may bring the type from elsewhere.
	err := yaml.Unmarshal(o.Text, &header)
	return header, err
}
