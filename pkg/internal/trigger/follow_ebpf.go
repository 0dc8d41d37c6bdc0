package trigger

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

var errSilent = errors.New("it attached, but did not fire in the self-test")

func (k *Keeper) startEBPF() (source, error) {
	var reasons []string
	for _, method := range k.opts.Methods {
		ebpf, err := AttachEBPF(method)
		if errors.Is(err, os.ErrPermission) && len(reasons) == 0 {
			return source{}, err // a refusal holds for every method
		}
		if err != nil {
			reasons = append(reasons, err.Error())
			continue
		}
		test := k.teardownSource
		if method == Kretprobe {
			test = k.hintSource
		}
		s, err := test(ebpf)
		if err != nil {
			ebpf.Close()
			reasons = append(reasons, fmt.Sprintf("%s: %v", ebpf.Hook, err))
			continue
		}
		if !s.confirms && len(reasons) > 0 {
			k.opts.Log.Info("eBPF cannot name the causes of deaths here", "reason", strings.Join(reasons, "; "))
		}
		return s, nil
	}
	return source{}, errors.New(strings.Join(reasons, "; "))
}

func (k *Keeper) teardownSource(ebpf *EBPF) (source, error) {
	if err := testEBPF(ebpf); err != nil {
		return source{}, err
	}
	return source{hook: ebpf.Hook, confirms: true, follow: func(ctx context.Context) error { return k.followEBPF(ctx, ebpf) }}, nil
}

func testEBPF(ebpf *EBPF) error {
	return testHook(ebpf, func(ended fault.Device) error {
		for {
			if teardown, err := ebpf.Next(); err != nil || teardown.Device == ended {
				return err
			}
		}
	})
}

// testHook ends a throwaway connection, and gives await selfTestTimeout to hear of that.
func testHook(ebpf *EBPF, await func(ended fault.Device) error) error {
	throwaway, err := probe.NewThrowaway()
	if err != nil {
		return err
	}
	defer throwaway.Close()
	throwaway.End()
	timeout := time.AfterFunc(selfTestTimeout, ebpf.Interrupt)
	if err := await(throwaway.Device); !timeout.Stop() || err != nil {
		return errSilent
	}
	return nil
}

func (k *Keeper) followEBPF(ctx context.Context, ebpf *EBPF) error {
	defer ebpf.Close()
	defer context.AfterFunc(ctx, ebpf.Interrupt)()
	for {
		teardown, err := ebpf.Next()
		if err != nil {
			return fmt.Errorf("read its events: %w", err)
		}
		k.opts.Sink.Teardown(teardown)
		if lost := ebpf.Lost(); lost > 0 {
			k.opts.Sink.Lost(lost)
		}
	}
}
