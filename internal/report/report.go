// Package report builds every report on a cluster: that of a failed test, of "kcmenv inject", "run"
// and "why", and the list of what is terminating in an export. A [Builder] gathers a [Report], which
// formats itself.
//
// A report is ordered by [Evidence] that a test was hurt, and within that by [Topic].
package report

import (
	"regexp"
	"slices"
	"strings"
)

// A Topic is what one section of a Report is about.
type Topic int

// The topics, with the likeliest cause of a failure first.
const (
	Broken Topic = iota
	Operator
	Habits
	Missed
	Refused
	Stuck
	Unready
	Waiting
	Warnings
	Deleted
	Logged
	Unknown
)

// Evidence is how much shows that an entry is why a test failed.
type Evidence int

// The degrees of evidence, from the least.
const (
	// Afterwards is for what happened once the test had failed already.
	Afterwards Evidence = iota - 1
	NoEvidence
	// Nearby is for trouble that has only something to do with what a test was waiting for.
	Nearby
	// NotFound is for an object that a test read or deleted, as a wait or a tear-down does on purpose.
	NotFound
	// FailedWrite is for an object that a request could not change. An operator may expect that.
	FailedWrite
	// Hurt is for what a test was waiting for when it failed or gave up, and for a part that is out of order.
	Hurt
)

// An Entry is one finding. Its text may have several lines.
type Entry struct {
	Topic    Topic
	Evidence Evidence `json:",omitempty"`
	Text     string
	Cure     string `json:",omitempty"`
	// Cause is the same for entries that can stand in for each other. If it is "", none can.
	Cause string `json:",omitempty"`
}

// A Report holds findings.
type Report []Entry

// entries returns an entry for each text.
func entries(topic Topic, texts ...string) (r Report) {
	for _, text := range texts {
		r = append(r, Entry{Topic: topic, Text: text})
	}
	return r
}

// particulars matches what differs between objects that have the same trouble: quoted text, and
// words that hold a number, a slash or a hyphen.
var particulars = regexp.MustCompile(`"(\\.|[^"\\])*"|[^\s"]*[-/\d][^\s"]*`)

// objectEntries is like entries, for lines of the form "Kind NAME: CAUSE".
func objectEntries(topic Topic, lines ...string) Report {
	r := entries(topic, lines...)
	for i, line := range lines {
		kind, _, _ := strings.Cut(line, " ")
		if _, cause, found := strings.Cut(line, ": "); found {
			r[i].Cause = kind + particulars.ReplaceAllString(cause, "")
		}
	}
	return r
}

// with returns a copy of r whose entries all have some evidence.
func (r Report) with(evidence Evidence) Report {
	r = slices.Clone(r)
	for i := range r {
		r[i].Evidence = evidence
	}
	return r
}

// mentions reports whether any entry has a text within its own.
func (r Report) mentions(text string) bool {
	return slices.ContainsFunc(r, func(e Entry) bool { return strings.Contains(e.Text, text) })
}
