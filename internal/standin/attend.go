package standin

import (
	"context"
	"io"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

const (
	// lookPatience limits each look at a cluster, which can delay the launcher's Stop.
	lookPatience = 3 * time.Second
	// feedPause is how soon a stalled poll is looked into.
	feedPause = 25 * time.Millisecond
)

// lookLabel names the socket on which an API server's stand-in hears that its etcd is about to
// stop. Some launchers stop both at once, and the last look needs etcd.
func lookLabel(etcdURLs string) string {
	first, _, _ := strings.Cut(etcdURLs, ",")
	address, err := url.Parse(first)
	if err != nil || address.Port() == "" {
		return "etcd-2379"
	}
	return "etcd-" + address.Port()
}

// attend reports on the cluster until ctx ends, and then takes a last look at it.
func (r run) attend(ctx context.Context, reports *report.Builder) {
	feed := reports.Feed(r.link.report)
	look := func(at func(context.Context)) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookPatience)
		defer cancel()
		at(ctx)
	}
	var looked time.Time
	lastLook := func() {
		// After a look that etcd has asked for, there is no etcd for another, unless a test has restarted it.
		if r.link.connected() && time.Since(looked) > etcdPatience+lookPatience {
			look(feed.Conclude)
			looked = time.Now()
		}
	}
	stopping, stopListening := listenForEtcd(reports.Guard, r.given.Value("etcd-servers"))
	defer stopListening()
	for {
		select {
		case <-time.After(feedPause):
			look(feed.CatchUp)
		case etcd := <-stopping:
			lastLook()
			_ = etcd.Close()
		case <-ctx.Done():
			lastLook()
			return
		}
	}
}

// listenForEtcd returns the calls of etcd's stand-in, each of which waits until it is closed. If it
// cannot listen, there are none.
func listenForEtcd(guard *process.Guard, etcdURLs string) (calls <-chan net.Conn, stop func()) {
	listener, err := guard.Listen(lookLabel(etcdURLs))
	if err != nil {
		return nil, func() {}
	}
	accepted, stopped := make(chan net.Conn), make(chan struct{})
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			select {
			case accepted <- conn:
			case <-stopped:
				_ = conn.Close()
			}
		}
	}()
	return accepted, func() {
		close(stopped)
		_ = listener.Close()
	}
}

// awaitLastLooks has the API servers of an etcd take their last look, and waits for that.
func awaitLastLooks(etcdURLs string) {
	deadline := time.Now().Add(lookPatience)
	for _, socket := range process.FindSockets(lookLabel(etcdURLs)) {
		if conn, err := net.Dial("unix", socket); err == nil {
			_ = conn.SetDeadline(deadline) // It fails only if the other side has gone.
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	}
}
