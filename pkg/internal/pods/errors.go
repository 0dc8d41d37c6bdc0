package pods

import (
	"errors"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	utilnet "k8s.io/apimachinery/pkg/util/net"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
)

func statusOf(err error) int {
	var status apierrors.APIStatus
	if !errors.As(err, &status) {
		return 0
	}
	return int(status.Status().Code)
}

// Refused reports whether RBAC or admission has denied a request. A webhook's denial is 400 unless it chooses a code.
func Refused(err error) bool {
	switch statusOf(err) {
	case http.StatusNotFound, http.StatusRequestTimeout, http.StatusConflict, http.StatusGone, http.StatusTooManyRequests:
		return false
	default:
		return statusOf(err)/100 == 4
	}
}

// Outdated reports whether a pod has gone, changed or been replaced since it was read.
func Outdated(err error) bool { return apierrors.IsNotFound(err) || apierrors.IsConflict(err) }

// MayStillCommit reports whether a write that failed may have been carried out, or may yet be.
func MayStillCommit(err error) bool {
	return err != nil && !utilnet.IsConnectionRefused(err) && (statusOf(err)/100 != 4 || statusOf(err) == http.StatusRequestTimeout)
}

// Quote keeps an error from outside on one line.
func Quote(err error) string { return fault.Quote(err.Error()) }

// TroubleAfter adds the result of a request that was sent at some time to the trouble so far.
func TroubleAfter(before policy.Trouble, err error, sent time.Time) policy.Trouble {
	if err == nil {
		return policy.Trouble{}
	}
	if !before.Since.IsZero() {
		sent = before.Since
	}
	trouble := policy.Trouble{Error: Quote(err), Since: sent}
	// Two disruption budgets on one pod give a 500.
	if apierrors.HasStatusCause(err, "DisruptionBudget") || strings.Contains(err.Error(), "PodDisruptionBudget") {
		trouble.Denial = policy.EvictionRefused
	} else if Refused(err) {
		trouble.Denial = policy.APIRefused
	}
	return trouble
}
