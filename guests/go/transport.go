//go:build wasip1

package sdk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"time"
	_ "unsafe" // For go:linkname.

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.example/sdk/internal/project"
	"davit.example/sdk/internal/wit"
)

// roundTrip takes the place of every http.Transport. So all of client-go's clients work as they are,
// with their own error types.
//
//go:linkname roundTrip
func roundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		var err error
		body, err = io.ReadAll(request.Body)
		if err := errors.Join(err, request.Body.Close()); err != nil {
			return nil, err
		}
	}
	ctx := request.Context()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if method := request.Method; method != "" && method != http.MethodGet && method != http.MethodHead {
		if err := checkMayWrite(ctx); err != nil {
			return nil, err
		}
	}
	if request.URL.Host != project.APIServerHost {
		return sendOutside(request, body)
	}
	code := http.StatusOK
	answer, err := callAPIServer(request, body)
	if status := statusOf(err); status != nil {
		code = int(status.Code)
		answer, err = json.Marshal(status)
	} else if request.Method == http.MethodPost {
		code = http.StatusCreated
	}
	if err != nil {
		return nil, err
	}
	return respond(request, code, http.Header{"Content-Type": {"application/json"}}, answer), nil
}

// statusOf returns what the API server said, or would say in place of the host; or nil.
func statusOf(err error) *metav1.Status {
	var refusal *wit.Error
	if !errors.As(err, &refusal) {
		return nil
	}
	status := &metav1.Status{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}, Status: metav1.StatusFailure,
		Code: int32(refusal.Code), Reason: metav1.StatusReason(refusal.Reason), Message: refusal.Message,
	}
	switch {
	case refusal.Status != nil && json.Unmarshal(refusal.Status, status) == nil:
	case refusal.Reason == "NotGranted":
		status.Code, status.Reason = http.StatusForbidden, metav1.StatusReasonForbidden
	case refusal.Reason == "NotServed":
		status.Reason = metav1.StatusReasonNotFound
	case refusal.Code == 0:
		return nil
	}
	return status
}

func sendOutside(request *http.Request, body []byte) (*http.Response, error) {
	var headers wit.Pairs
	for _, name := range slices.Sorted(maps.Keys(request.Header)) {
		for _, value := range request.Header[name] {
			headers = append(headers, name, value)
		}
	}
	var timeout time.Duration
	deadline, hasDeadline := request.Context().Deadline()
	if hasDeadline {
		timeout = max(time.Until(deadline), time.Millisecond)
	}
	method, url := request.Method, *request.URL
	if method == "" {
		method = http.MethodGet
	}
	url.User, url.Fragment = nil, ""
	answer, err := wit.SendHTTP(method, url.String(), headers, body, timeout)
	if err != nil && hasDeadline && !time.Now().Before(deadline) {
		// The context's timer could not fire while the host had the call.
		<-request.Context().Done()
		return nil, request.Context().Err()
	} else if err != nil {
		return nil, err
	}
	header := http.Header{}
	for pair := range slices.Chunk(answer.Headers, 2) {
		header.Add(pair[0], pair[1])
	}
	return respond(request, answer.Status, header, answer.Body), nil
}

func respond(request *http.Request, code int, header http.Header, body []byte) *http.Response {
	return &http.Response{
		Status: fmt.Sprint(code, " ", http.StatusText(code)), StatusCode: code,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: header, Body: io.NopCloser(bytes.NewReader(body)), ContentLength: int64(len(body)),
		Request: request,
	}
}
