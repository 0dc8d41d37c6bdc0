package advice

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Fetch is the command that packs a directory which was set aside, on its node.
func Fetch(folder string) string { return "tar -C " + word(folder) + " -czf stranded.tar.gz ." }

// Unseal is the command that lifts a seal.
func Unseal(path string) string { return "chattr -i " + word(path) }

// Unmount is the command that detaches a plug.
func Unmount(path string) string { return "umount -l " + word(path) }

var plainWord = regexp.MustCompile(`^(\w[\w.,:=/-]*)?$`)

// word makes one word of a text, with nothing in it that a shell or a terminal would act on.
func word(text string) string {
	if plainWord.MatchString(text) {
		return text
	}
	plain := func(b byte) bool { return b >= ' ' && b <= '~' && b != '\'' }
	if !slices.ContainsFunc([]byte(text), func(b byte) bool { return !plain(b) }) {
		return "'" + text + "'"
	}
	var escaped strings.Builder
	for _, b := range []byte(text) {
		if plain(b) && b != '\\' {
			escaped.WriteByte(b)
		} else {
			fmt.Fprintf(&escaped, `\%03o`, b)
		}
	}
	return "$'" + escaped.String() + "'"
}

func words(texts []string) string {
	var all []string
	for _, text := range texts {
		all = addOnce(all, word(text))
	}
	return strings.Join(all, " ")
}
