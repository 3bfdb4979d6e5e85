package printable

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

func TestAnyTextComesOutPrintable(t *testing.T) {
	const plain = `system:role "é" 日本\`
	if Name(plain) != plain || Line(plain) != plain {
		t.Errorf("ordinary text became %s and %s", Name(plain), Line(plain))
	}
	random, pieces := rand.New(rand.NewPCG(5, 6)), []string{"a", "é", " ", `"`, "\n", "\r", "\x1b[2J", "\x9b", "\u009b", "\u202e", "\x00"}
	for range 500 {
		text := ""
		for range random.IntN(6) {
			text += pieces[random.IntN(len(pieces))]
		}
		if both := Name(text) + Line(text); !utf8.ValidString(both) || strings.ContainsFunc(both, func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Fatalf("%q came out as %q", text, both)
		}
		if back, _ := strconv.Unquote(Name(text)); Name(text) != text && back != text {
			t.Fatalf("%q cannot be read back from %s", text, Name(text))
		}
	}
}

func TestCapKeepsBothEndsOfALongLine(t *testing.T) {
	for size := range 1200 {
		line := "start" + strings.Repeat("€", size) + strings.Repeat(" ", size%3) + "cure"
		got := strings.Split(Cap("short\n"+line), "\n")
		whole := len(line) <= longestLine
		if got[0] != "short" || len(got[1]) > longestLine || (got[1] == line) != whole || strings.Contains(got[1], "bytes cut") == whole ||
			!utf8.ValidString(got[1]) || !strings.HasPrefix(got[1], "start") || !strings.HasSuffix(got[1], "cure") {
			t.Fatalf("a line of %d bytes became %q", len(line), got)
		}
	}
}
