// Command checked is fusewatch with a check for leaked goroutines at exit. The
// node tests run it, built with the race detector.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"go.uber.org/goleak"

	"github.com/fusewatch/fusewatch/pkg/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	before := goleak.IgnoreCurrent()
	code := cli.Main(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	if code == 0 && !strings.HasSuffix(os.Args[1], "-helper") {
		// The one goroutine that may stay waits for a helper that is stuck in a hung daemon.
		if err := goleak.Find(before, goleak.IgnoreAnyFunction("os/exec.(*Cmd).Wait")); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 70
		}
	}
	stop()
	os.Exit(code)
}
