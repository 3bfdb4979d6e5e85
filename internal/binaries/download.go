package binaries

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"time"

	"golang.org/x/net/http/httpproxy"
	"k8s.io/apimachinery/pkg/util/wait"
)

// limits are the bounds on a transfer. Tests shrink them.
type limits struct {
	file, index int64
	// connect bounds the DNS lookup with the connection, and again the TLS handshake.
	// stall bounds each wait for data after that.
	connect, stall time.Duration
	backoff        wait.Backoff
}

func defaultLimits() limits {
	return limits{
		file: 1 << 30, index: 16 << 20,
		// A resolver repeats a lost DNS query after five seconds, and may have to do so twice.
		connect: 15 * time.Second, stall: 30 * time.Second,
		backoff: wait.Backoff{Steps: 4, Duration: 250 * time.Millisecond, Factor: 2, Jitter: 0.2},
	}
}

const (
	maxRetryAfter = 10 * time.Second
	maxRedirects  = 10
	// maxTimeouts is lower than the number of attempts, because each time-out is a long wait.
	maxTimeouts = 3
)

type tooLargeError struct{ limit int64 }

func (e tooLargeError) Error() string {
	if e.limit >= 1<<30 {
		return fmt.Sprintf("refused: larger than the limit of %d GiB", e.limit>>30)
	}
	return fmt.Sprintf("refused: larger than the limit of %g MiB", float64(e.limit)/(1<<20))
}

// copyAtMost is io.Copy that fails, and does not just stop, at the limit.
func copyAtMost(to io.Writer, from io.Reader, limit int64) error {
	n, err := io.Copy(to, io.LimitReader(from, limit+1))
	if n > limit {
		return tooLargeError{limit}
	}
	return err
}

// writeFile leaves a whole executable file at path, or none.
func (l limits) writeFile(path string, content io.Reader) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	if err := errors.Join(copyAtMost(file, content, l.file), file.Sync(), file.Close()); err != nil {
		return errors.Join(err, os.Remove(path))
	}
	return nil
}

type statusError struct {
	code       int
	retryAfter time.Duration
}

func (e statusError) Error() string {
	return fmt.Sprintf("status %d %s", e.code, http.StatusText(e.code))
}

func hasStatus(err error, code int) bool {
	var status statusError
	return errors.As(err, &status) && status.code == code
}

// isAbsent allows for hosts that answer 403 for a file that they do not have.
func isAbsent(err error) bool {
	return hasStatus(err, http.StatusNotFound) || hasStatus(err, http.StatusForbidden)
}

type downloader struct {
	limits limits
	status Status
	client *http.Client
	// silent has the hosts that left every attempt at a file unanswered. They are not
	// asked again, or each of their files would cost the same long wait.
	silent map[string]error
}

func newDownloader(limits limits, status Status) *downloader {
	// net/http's own ProxyFromEnvironment reads the variables only once in a process.
	proxy := httpproxy.FromEnvironment().ProxyFunc()
	client := &http.Client{CheckRedirect: followRedirect, Transport: &http.Transport{
		Proxy:                 func(r *http.Request) (*url.URL, error) { return proxy(r.URL) },
		DialContext:           (&net.Dialer{Timeout: limits.connect}).DialContext,
		TLSHandshakeTimeout:   limits.connect,
		ResponseHeaderTimeout: limits.stall,
		// A checksum covers the bytes as the server stores them, so they must not be decompressed.
		// Without keep-alives, no idle connection outlives the fetch.
		DisableCompression: true,
		DisableKeepAlives:  true,
	}}
	return &downloader{limits: limits, status: status, client: client, silent: map[string]error{}}
}

func followRedirect(next *http.Request, via []*http.Request) error {
	if len(via) >= maxRedirects {
		return fmt.Errorf("more than %d redirects", maxRedirects)
	}
	shareCredentials(via[0].URL, next.URL)
	return nil
}

// shareCredentials passes a mirror's credentials on to a link to the same server, and to no other.
func shareCredentials(from, to *url.URL) {
	if to.User == nil && to.Scheme == from.Scheme && to.Host == from.Host {
		to.User = from.User
	}
}

// get hands the body at location to consume. After a fault that may pass, it starts again.
func (d *downloader) get(ctx context.Context, location *url.URL, limit int64, consume func(body io.Reader, size int64) error) error {
	if err := d.silent[location.Host]; err != nil {
		return err
	}
	backoff, timeouts := d.limits.backoff, 0
	for {
		err := d.getOnce(ctx, location, limit, consume)
		if err == nil {
			return nil
		}
		pause, again := retryAfter(err)
		err = fmt.Errorf("%s: %w", redact(location), err)
		var timeout timeoutError
		if errors.As(err, &timeout) {
			timeouts++
		}
		if timeouts == maxTimeouts && !timeout.inBody {
			d.silent[location.Host] = err
		}
		if !again || backoff.Steps == 0 || timeouts == maxTimeouts || ctx.Err() != nil {
			return err
		}
		d.status.Say(fmt.Sprintf("%v; trying again", err))
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(max(pause, backoff.Step())):
		}
	}
}

func (d *downloader) getOnce(ctx context.Context, location *url.URL, limit int64, consume func(io.Reader, int64) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, location.String(), nil)
	if err != nil {
		return rootCause(err)
	}
	response, err := d.client.Do(request)
	if err != nil {
		return transferError(ctx, err)
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode != http.StatusOK:
		seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
		return statusError{code: response.StatusCode, retryAfter: min(time.Duration(seconds)*time.Second, maxRetryAfter)}
	case response.ContentLength > limit:
		return tooLargeError{limit}
	}
	watchdog := time.AfterFunc(d.limits.stall, func() {
		cancel(timeoutError{error: fmt.Errorf("stalled: nothing arrived for %s", d.limits.stall), inBody: true})
	})
	defer watchdog.Stop()
	body := response.Body
	return consume(readerFunc(func(p []byte) (int, error) {
		watchdog.Reset(d.limits.stall)
		n, err := body.Read(p)
		if err != nil && !errors.Is(err, io.EOF) {
			err = transferError(ctx, err)
		}
		return n, err
	}), response.ContentLength)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// brokenError is a connection that was made and then lost.
type brokenError struct{ error }

// A timeoutError is a wait that ran out: for DNS, a connection, TLS, the reply or more of its body.
type timeoutError struct {
	error
	inBody bool
}

func transferError(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	// url.Error would repeat the URL with its user name and query, which may be tokens.
	var urlErr *url.Error
	if errors.As(err, &urlErr) {
		if err = urlErr.Err; urlErr.Timeout() {
			return timeoutError{error: err}
		}
	}
	var netErr *net.OpError
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.As(err, &netErr) && (netErr.Op == "read" || netErr.Op == "write") {
		return brokenError{fmt.Errorf("the connection broke off: %w", err)}
	}
	return err
}

// retryAfter reports whether a fault may pass, and how long the server asked us to wait.
// A refused connection or an unknown host name is final, so that being offline costs no wait.
func retryAfter(err error) (time.Duration, bool) {
	var status statusError
	if errors.As(err, &status) {
		return status.retryAfter, status.code >= http.StatusInternalServerError || status.code == http.StatusTooManyRequests
	}
	return 0, errors.As(err, &brokenError{}) || errors.As(err, &timeoutError{})
}

// parseURL never quotes its input, which may hold a password.
func parseURL(text string) (*url.URL, error) {
	location, err := url.Parse(text)
	if err != nil || location.Host == "" || location.Scheme != "http" && location.Scheme != "https" {
		return nil, errors.New("not a URL of the form https://host/path (percent-encode any special characters in a password)")
	}
	return location, nil
}

func redact(location *url.URL) string {
	return (&url.URL{Scheme: location.Scheme, Host: location.Host, Path: location.Path}).String()
}

// rootCause drops the wrappers that repeat a path or a URL.
func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}
