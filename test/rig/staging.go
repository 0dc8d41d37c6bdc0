package rig

import (
	"crypto/sha256"
	"fmt"
	"time"
)

// StagingFolder is relative to kubelet's directory, and begins with a slash.
func StagingFolder(driver, volume string) string {
	return fmt.Sprintf("/plugins/kubernetes.io/csi/%s/%x", driver, sha256.Sum256([]byte(volume)))
}

// Staging returns the folder, on a node, that holds a staged volume's globalmount and vol_data.json.
func (*Scene) Staging(volume string) string {
	return "/var/lib/kubelet" + StagingFolder(Staged, volume)
}

// Succeeds reports whether a shell command does on the scene's node.
func (s *Scene) Succeeds(command string) bool {
	s.T.Helper()
	return s.Exec(s.T, s.Node, "if { "+command+"; } &>/dev/null; then echo yes; fi") == "yes"
}

// RemoveStagings removes what is left of the staged volumes, once no pod uses
// them. After failed unstages, kubelet's back-off can keep it there for minutes.
func (s *Scene) RemoveStagings() {
	s.T.Helper()
	const kubeletsTurn = 2 * time.Second
	deadline := time.Now().Add(kubeletsTurn)
	for _, volume := range s.staged.All() {
		folder := s.Staging(volume)
		Eventually(s.T, folder+" to go", func() bool {
			if time.Now().Before(deadline) {
				return s.Succeeds("test ! -e " + folder)
			}
			return s.Succeeds(fmt.Sprintf("while umount -l %s/globalmount; do :; done; rm -rf --one-file-system %[1]s", folder))
		})
	}
}
