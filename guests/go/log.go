//go:build wasip1

package sdk

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"k8s.io/klog/v2"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	"davit.example/sdk/internal/wit"
)

var (
	hostLogger = logr.New(logSink{})
	lastLine   string
	// isMuted hides the errors of calls that a native run would not make.
	isMuted bool
)

// controller-runtime keeps the first logger that it gets, so the one that main sets is not used.
func init() {
	logf.SetLogger(hostLogger)
	klog.SetLoggerWithOptions(hostLogger, klog.ContextualLogger(true))
	// klog passes a fatal line on as information.
	klog.OsExit = func(code int) {
		wit.Panicking("the operator exited after a fatal line: " + lastLine)
		os.Exit(code)
	}
}

// logSink writes to the host's log: V(0) as info, V(1) as debug, and the rest as trace.
type logSink struct {
	name   string
	values []any
}

func (logSink) Init(logr.RuntimeInfo) {}

func levelOf(verbosity int) wit.Level {
	// Every instance runs main, and would repeat its lines.
	if !guest.isSetUp {
		verbosity++
	}
	return min(wit.LevelInfo+wit.Level(verbosity), wit.LevelTrace)
}

func (logSink) Enabled(verbosity int) bool {
	return verbosity == 0 || levelOf(verbosity) <= wit.MaxLevel()
}

func (s logSink) WithName(name string) logr.LogSink {
	return logSink{strings.TrimPrefix(s.name+"."+name, "."), s.values}
}

func (s logSink) WithValues(values ...any) logr.LogSink {
	return logSink{s.name, slices.Concat(s.values, values[:len(values)&^1])}
}

func (s logSink) Info(verbosity int, message string, values ...any) {
	lastLine = message
	if level := levelOf(verbosity); level <= wit.MaxLevel() {
		wit.Log(level, message, s.fields(values))
	}
}

func (s logSink) Error(err error, message string, values ...any) {
	if isMuted {
		return
	}
	fields := s.fields(values)
	if err != nil {
		fields = append(fields, "error", describe(err))
	}
	wit.Log(wit.LevelError, message, fields)
	// A main that fails logs an error and exits.
	if !guest.isSetUp {
		wit.Panicking(fmt.Sprintf("main exited after the error %q: %v", message, err))
	}
}

func (s logSink) fields(values []any) (fields wit.Pairs) {
	if s.name != "" {
		fields = append(fields, "logger", s.name)
	}
	for _, value := range slices.Concat(s.values, values[:len(values)&^1]) {
		fields = append(fields, describe(value))
	}
	return fields
}

func describe(value any) string {
	switch value := value.(type) {
	case string:
		return value
	case error, fmt.Stringer:
		return fmt.Sprint(value)
	case logr.Marshaler:
		return fmt.Sprint(value.MarshalLog())
	}
	if text, err := json.Marshal(value); err == nil {
		return strings.Trim(string(text), `"`)
	}
	return fmt.Sprint(value)
}

var (
	noted        = map[[2]string]bool{}
	pendingNotes [][3]string
)

// noteOnce logs a difference from a native run. A note from setup waits for the first call, so that
// an instance which only checks the declaration stays silent.
func noteOnce(message, field, value string) {
	if key := [2]string{message, value}; !noted[key] {
		noted[key] = true
		pendingNotes = append(pendingNotes, [3]string{message, field, value})
	}
	if guest.isSetUp {
		reportNotes()
	}
}

func reportNotes() {
	notes := pendingNotes
	pendingNotes = nil
	for _, note := range notes {
		wit.Log(wit.LevelInfo, note[0], note[1:])
	}
}
