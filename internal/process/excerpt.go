package process

import (
	"regexp"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	excerptLines    = 8
	excerptLineSize = 600
)

// confidential matches what a process logs only at a high verbosity or with its
// audit log on standard output: bodies with their continuation lines, tokens and keys.
var confidential = regexp.MustCompile(`(?m)((?:Request|Response) Body|"(?:request|response)Object":).*(?:\n(?:\t| >|[0-9a-f]{8}  ).*)*` +
	`|\beyJ[\w-]+\.[\w-]+\.[\w-]+|(?i:bearer) [\w.~+/=-]{16,}|(?s:-----BEGIN [A-Z ]*PRIVATE KEY-----.*?-----END [A-Z ]*-----)`)

// Redact returns a log with its secrets left out.
func Redact(log string) string { return confidential.ReplaceAllString(log, "$1[redacted]") }

// errorLine matches klog's errors, etcd's, and the flag packages' complaints,
// which pages of usage text follow.
var errorLine = regexp.MustCompile(`^([EF]\d{4} |[Ee]rror\b|panic:|fatal|flag provided|invalid (value|argument))|"level":"(error|fatal|panic)"|"err":`)

// ErrorLines returns the lines of output that report an error.
func ErrorLines(output string) []string {
	return slices.DeleteFunc(slices.Collect(strings.Lines(output)), func(line string) bool { return !errorLine.MatchString(line) })
}

// Excerpt returns the lines of output that best explain a failure, ready to
// append to an error message: the last errors, or else the last lines.
func Excerpt(output string) string {
	if errorLines := ErrorLines(output); len(errorLines) > 0 {
		output = strings.Join(slices.Compact(errorLines), "")
	}
	if strings.TrimSpace(output) == "" {
		return ", with no output"
	}
	return ":\n" + Tail(output, excerptLines)
}

// Tail returns the last n lines of output, indented and cut to a readable width.
func Tail(output string, n int) string {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	lines = lines[max(0, len(lines)-n):]
	for i, line := range lines {
		if len(line) > excerptLineSize {
			line = strings.ToValidUTF8(line[:excerptLineSize], "") + "..."
		}
		lines[i] = "  " + printable.Line(strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "  "))
	}
	return strings.Join(lines, "\n")
}
