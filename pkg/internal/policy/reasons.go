package policy

// Reason is why a pod is or is not deleted. The values appear in metrics and Events.
type Reason string

// The reasons.
const (
	MountDead   Reason = "MountDead"
	Terminating Reason = "Terminating"

	DriverRepair Reason = "DriverRepair"
	MayFinish    Reason = "MayFinish"
	LookingUp    Reason = "LookingUp"
	Restaging    Reason = "Restaging"
	Repairing    Reason = "Repairing"
	AwaitingTurn Reason = "AwaitingTurn"
	KeptOpen     Reason = "KeptOpen"
	Restarting   Reason = "Restarting"
	BlocksDaemon Reason = "BlocksDaemon"

	NotDead           Reason = "NotDead"
	HostPath          Reason = "HostPath"
	HostPathNotListed Reason = "HostPathNotListed"
	BareHostPath      Reason = "BareHostPath"
	NotAborted        Reason = "NotAborted"
	SharedRepair      Reason = "SharedRepair"
	PlainDirectory    Reason = "PlainDirectory"
	UnknownVolume     Reason = "UnknownVolume"
	Finished          Reason = "Finished"
	StaticPod         Reason = "StaticPod"
	NoOwner           Reason = "NoOwner"
	OwnerKind         Reason = "OwnerKind"
	JobWouldFail      Reason = "JobWouldFail"
	Annotated         Reason = "Annotated"
	RepairOnly        Reason = "RepairOnly"
	BadAnnotation     Reason = "BadAnnotation"
	DriverExcluded    Reason = "DriverExcluded"
	NamespaceExcluded Reason = "NamespaceExcluded"
	LabelsExcluded    Reason = "LabelsExcluded"
	LocalData         Reason = "LocalData"
	Protected         Reason = "Protected"
	StaleProcess      Reason = "StaleProcess"
	Sandboxed         Reason = "Sandboxed"
	AutomounterGone   Reason = "AutomounterGone"
	DriverMountDead   Reason = "DriverMountDead"
	DriverInUse       Reason = "DriverInUse"
	DryRun            Reason = "DryRun"
	BackingOff        Reason = "BackingOff"
	RemountBackingOff Reason = "RemountBackingOff"
	EvictionRefused   Reason = "EvictionRefused"
	APIRefused        Reason = "APIRefused"
	NotHelping        Reason = "NotHelping"
	ClearingOff       Reason = "ClearingOff"
	StuckTerminating  Reason = "StuckTerminating"

	RestagingOff Reason = "RestagingOff"
	UserInTheWay Reason = "UserInTheWay"
	BudgetSpent  Reason = "BudgetSpent"
	DriverDown   Reason = "DriverDown"

	// Only "fusewatch status" gives these. In Events and metrics, the first three are UserInTheWay.
	PassesTaint Reason = "PassesTaint"
	LongGrace   Reason = "LongGrace"
	EndsSlowly  Reason = "EndsSlowly"
	NotMounted  Reason = "NotMounted"
)
