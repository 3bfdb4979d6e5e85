// Package kubelet decides what a kubelet would write into a pod's status, if the
// pod's containers behaved as a test has asked. It does no I/O.
package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// StateAnnotation holds Rules, on a pod or on its namespace.
const StateAnnotation = "kcmenv/pod-state"

// A State is how a test wants a container to behave.
type State string

// The states, besides those that Exited returns.
const (
	Ready     State = "Ready"
	Pending   State = "Pending"
	Unready   State = "Unready"
	Crashing  State = "CrashLoopBackOff"
	NoImage   State = "ImagePullBackOff"
	OOMKilled State = "OOMKilled"
	Manual    State = "Manual"
)

const exitedPrefix = "Exited:"

// Exited returns the state in which a container exits with a code.
func Exited(code int32) State { return State(exitedPrefix + strconv.Itoa(int(code))) }

// ExitCode returns the code of a state that ends a container once.
func (s State) ExitCode() (code int32, exits bool) {
	if s == OOMKilled {
		return killedCode, true
	}
	digits, exits := strings.CutPrefix(string(s), exitedPrefix)
	number, err := strconv.ParseUint(digits, 10, 8)
	return int32(number), exits && err == nil
}

// Exits reports whether the state ends a container once.
func (s State) Exits() bool {
	_, exits := s.ExitCode()
	return exits
}

// Match returns the one of states that a person means by text, whatever its letter case and white space.
func Match[S ~string](text string, states ...S) (state S, found bool) {
	word := strings.Join(strings.Fields(text), "")
	i := slices.IndexFunc(states, func(state S) bool { return strings.EqualFold(word, string(state)) })
	if i < 0 {
		return "", false
	}
	return states[i], true
}

func parseState(text string) (State, error) {
	if state, found := Match(text, Ready, Pending, Unready, Crashing, NoImage, OOMKilled, Manual); found {
		return state, nil
	}
	word, digits, _ := strings.Cut(text, ":")
	code, valid := State(exitedPrefix + strings.TrimSpace(digits)).ExitCode()
	if _, exits := Match(word+":", exitedPrefix); exits && valid {
		return Exited(code), nil
	}
	return "", fmt.Errorf("%q is not a pod state; use Ready, Pending, Unready, CrashLoopBackOff, ImagePullBackOff, OOMKilled, Manual, "+
		"or Exited:CODE with a code from 0 to 255, followed by any of image=IMAGE, container=NAME and message=TEXT", text)
}

// A Rule puts some containers into a state.
type Rule struct {
	State State
	// Image and Container limit the rule, if they are set. A rule with no limit is for a pod's main containers.
	Image, Container string
	Message          string
}

// The keys of a rule's options.
const (
	ImageKey     = "image"
	ContainerKey = "container"
	MessageKey   = "message"
)

var plainValue = regexp.MustCompile(`^[\w./:@-]+$`)

// Option returns the text that adds an option to a rule's text.
func Option(key, value string) string {
	if !plainValue.MatchString(value) {
		value = strconv.Quote(value)
	}
	return " " + key + "=" + value
}

// String returns the rule as a person would type it.
func (r Rule) String() string {
	text := string(r.State)
	for _, option := range [][2]string{{ImageKey, r.Image}, {ContainerKey, r.Container}, {MessageKey, r.Message}} {
		if key, value := option[0], option[1]; value != "" {
			text += Option(key, value)
		}
	}
	return text
}

// Limited reports whether the rule names an image or a container.
func (r Rule) Limited() bool { return r.Image != "" || r.Container != "" }

func (r *Rule) set(key, value string) error {
	switch strings.ToLower(key) {
	case ImageKey:
		if _, err := parseImage(value); err != nil {
			return fmt.Errorf("%q is not an image: %w; give it as it is in the pod's spec", value, err)
		}
		r.Image = value
	case ContainerKey:
		if len(validation.IsDNS1123Label(value)) > 0 {
			return fmt.Errorf("%q cannot be the name of a container; give it as it is in the pod's spec", value)
		}
		r.Container = value
	default:
		// A status that held other bytes could not be read as JSON.
		r.Message = strings.ToValidUTF8(value, "\uFFFD")
	}
	return nil
}

// Rules are the content of StateAnnotation, oldest first. No two have the same limit.
type Rules []Rule

func (rs Rules) String() string {
	var texts []string
	for _, rule := range rs {
		texts = append(texts, rule.String())
	}
	return strings.Join(texts, "; ")
}

// With returns the rules once a test has set further ones. Each replaces the rule with the same limit.
func (rs Rules) With(added ...Rule) Rules {
	for _, rule := range added {
		rs = slices.DeleteFunc(slices.Clone(rs), func(old Rule) bool {
			// A rule with no limit also ends what was exempted from its predecessor, and Ready ends everything.
			overruled := !rule.Limited() && (old.State == Ready || rule.State == Ready)
			return overruled || rule.sameLimit(old)
		})
		rs = append(rs, rule)
	}
	return rs
}

func (r Rule) sameLimit(other Rule) bool {
	return r.Container == other.Container && sameImage(r.Image, other.Image)
}

var (
	// A bare word or value runs until the next option or rule.
	boundary  = regexp.MustCompile(`(?i)[;\n]|[\s,]+(image|container|message)\s*=|$`)
	optionKey = regexp.MustCompile(`(?i)^[\s,]*(image|container|message)\s*=[ \t]*`)
	quoted    = regexp.MustCompile(`^("(\\.|[^"\\])*"|'[^']*')`)
	ruleEnd   = regexp.MustCompile(`^[ \t\r,]*([;\n]|$)`)
)

// ParseRules reads rules such as `Unready; Exited:1 container=migrate message="no such table"`.
// A semicolon or a line break separates them. A blank text has none.
func ParseRules(text string) (rules Rules, _ error) {
	for {
		text = strings.TrimLeft(text, "; \t\r\n")
		if strings.TrimSpace(text) == "" {
			return rules, nil
		}
		rule, rest, err := cutRule(text)
		if err != nil {
			return nil, err
		}
		rules = append(slices.DeleteFunc(rules, rule.sameLimit), rule)
		text = rest
	}
}

func cutRule(text string) (rule Rule, rest string, err error) {
	word, rest := cutBare(text)
	rule.State, err = parseState(word)
	for err == nil {
		option := optionKey.FindStringSubmatch(rest)
		if option == nil {
			break
		}
		var value string
		value, rest, err = cutValue(rest[len(option[0]):])
		err = cmp.Or(err, rule.set(option[1], value))
	}
	end := ruleEnd.FindStringIndex(rest)
	if err == nil && end == nil {
		err = fmt.Errorf("%q follows a quoted value; put it inside the quotes, or a semicolon before it", strings.TrimSpace(rest))
	}
	if err != nil {
		return Rule{}, "", err
	}
	return rule, rest[end[1]:], nil
}

func cutBare(text string) (bare, rest string) {
	end := boundary.FindStringIndex(text)[0]
	return strings.TrimSpace(text[:end]), text[end:]
}

func cutValue(text string) (value, rest string, err error) {
	literal := quoted.FindString(text)
	switch {
	case strings.HasPrefix(literal, "'"):
		return strings.Trim(literal, "'"), text[len(literal):], nil
	case strings.HasPrefix(text, `"`):
		value, err = strconv.Unquote(literal)
		if err != nil {
			return "", "", errors.New(`a value in double quotes must end on its line, and have \" for a quote and \\ for a backslash`)
		}
		return value, text[len(literal):], nil
	default:
		value, rest = cutBare(text)
		return value, rest, nil
	}
}
