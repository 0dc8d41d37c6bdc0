package advice

import (
	"fmt"
	"hash/crc32"
	"regexp"
	"slices"
	"strings"

	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

// Fetch is the command that packs a directory which was set aside, on its node.
func Fetch(folder string) string {
	return policy.Pack(word(folder), fmt.Sprintf("stranded-%08x", crc32.ChecksumIEEE([]byte(folder))))
}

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

var clusterCommand = regexp.MustCompile(`(^|&& |; |run: )(kubectl|helm|fusewatch status) `)

// Aim points the commands in a text at the cluster that their reader has asked about. Either name may be empty.
func Aim(text, kubeconfig, context string) string {
	return clusterCommand.ReplaceAllStringFunc(text, func(command string) string {
		contextFlag := "--context="
		if strings.HasSuffix(command, "helm ") {
			contextFlag = "--kube-context="
		}
		if kubeconfig != "" {
			command += "--kubeconfig=" + word(kubeconfig) + " "
		}
		if context != "" {
			command += contextFlag + word(context) + " "
		}
		return command
	})
}
