// Command fusewatch gets pods back on a working mount when their FUSE daemon dies.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/fusewatch/fusewatch/pkg/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	code := cli.Main(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}
