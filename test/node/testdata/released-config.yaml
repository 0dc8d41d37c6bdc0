# Every key that version 1 of the format began with. The test fills in the namespaces.
version: 1
dryRun: false
method: evict
maxGracePeriod: 7s
restage: false
spareLocalData: true
drivers:
  include: [direct.fixture.test, staged.fixture.test, excluded.fixture.test, slow.fixture.test, unheld.fixture.test]
  exclude: [excluded.fixture.test]
namespaces:
  include: [$INCLUDED, $EXCLUDED]
  exclude: [$EXCLUDED]
podSelector: "!batch"
ownerKinds: [ReplicaSet, CloneSet.apps.kruise.io]
driverSettings:
  slow.fixture.test: {wait: 1h}
  unheld.fixture.test: {hold: false}
