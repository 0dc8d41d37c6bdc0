package fault

import "strconv"

// maxQuoted has room for a command line, and for what that command has printed.
const maxQuoted = 4000

// Quote keeps text from outside on one line. Of a longer text it drops the middle, since an error's cause tends to come last.
func Quote(text string) string {
	if len(text) > maxQuoted {
		text = text[:maxQuoted/2] + " … " + text[len(text)-maxQuoted/2:]
	}
	return strconv.Quote(text)
}
