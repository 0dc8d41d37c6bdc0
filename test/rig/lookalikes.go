package rig

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"

	storagev1 "k8s.io/api/storage/v1"
)

// Fixture drivers that the agent takes for real ones, since it matches names with a prefix.
const (
	LikeS3         = "fixture.ru.yandex.s3.csi"
	LikeCeph       = "fixture.cephfs.csi.ceph.com"
	LikeJuiceFS    = "fixture.csi.juicefs.com"
	LikeMountpoint = "fixture.s3.csi.aws.com"
	LikeOSS        = "fixture.ossplugin.csi.alibabacloud.com"
	LikeBlob       = "fixture.blob.csi.azure.com"
	LikeSeaweedFS  = "fixture.seaweedfs-csi-driver"
)

// Fixture drivers of which the agent must learn nothing from other tests.
const (
	Unstaging = "unstaging.fixture.test" // it advertises staging
	Unseen    = "unseen.fixture.test"    // likewise
	Linking   = "linking.fixture.test"
	Restaging = "restaging.fixture.test" // it stages, and tests configure a wait for it
	Informed  = "informed.fixture.test"  // it stages, is attached, and is told about pods
	Tokens    = "tokens.fixture.test"    // it is given service account tokens
)

// InstallMoreDrivers starts those drivers, all in one pod.
func (k *Kind) InstallMoreDrivers(t T) {
	t.Helper()
	const name = "drivers.fixture.test"
	stages := map[string]bool{LikeS3: true, LikeCeph: true, LikeOSS: true, LikeBlob: true, LikeSeaweedFS: true, Restaging: true, Unstaging: true, Unseen: true, LikeJuiceFS: false, LikeMountpoint: false, Linking: false, Informed: true, Tokens: false}
	const republishing = `"attachRequired":false,"podInfoOnMount":true,"requiresRepublish":true,"tokenRequests":[{"audience":"fixture"}]`
	drivers := slices.Sorted(maps.Keys(stages))
	template := Template(name, Privileged(), asPlugin)
	pattern := template.Spec.Containers[0]
	template.Spec.Containers = nil
	for i, driver := range drivers {
		k.DeclareDriver(t, driver, cmp.Or(map[string]string{
			LikeOSS:        `"attachRequired":true`,
			Informed:       `"attachRequired":true,"podInfoOnMount":true`,
			LikeMountpoint: republishing,
			LikeBlob:       republishing,
			Tokens:         `"attachRequired":false,"tokenRequests":[{"audience":"fixture"}]`,
		}[driver], `"attachRequired":false`))
		plugin := pattern
		plugin.Name, plugin.Args = fmt.Sprint("plugin-", i), []string{"csi", "-name", driver, fmt.Sprint("-stage=", stages[driver])}
		template.Spec.Containers = append(template.Spec.Containers, plugin)
	}
	k.createDaemonSet(t, name, template)
	k.awaitDrivers(t, drivers)
	k.AwaitRollout(t, "kube-system", name)
}

// StartAttacher confirms each attachment, and gives the plugin a name for it that no other has.
func (k *Kind) StartAttacher(t T) {
	t.Helper()
	const attachments = "/apis/storage.k8s.io/v1/volumeattachments"
	Watch(t, k.API, attachments+"?", func(c Change[storagev1.VolumeAttachment]) {
		if a := c.Object; c.Type == "ADDED" {
			_, _, _ = k.Request(http.MethodPatch, attachments+"/"+a.Name+"/status",
				fmt.Sprintf(`{"status":{"attached":true,"attachmentMetadata":{"attachment":%q}}}`, a.UID))
		}
	})
}
