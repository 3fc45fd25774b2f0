//go:build wasip1

package wit

import (
	"fmt"
	"runtime"
	"slices"
	"time"
	"unsafe"
)

// Guest answers the host's calls.
type Guest interface {
	Setup(Environment) ([]byte, error)
	Sync(Call, Key) Outcome
	// Filter gets no old object for an add, and no new one for a delete.
	Filter(call Call, watch, old, new string) ([]Key, error)
	Index(watch, index, object string) ([]string, error)
	Admit(call Call, request string) (Verdict, error)
	Convert(call Call, object, apiVersion string) ([]byte, error)
}

// Exported is set before the first call.
var Exported Guest

// Environment is what an instance starts with.
type Environment struct {
	Config        []byte
	HostNamespace string
	MemoryLimit   uint64
}

// Call is the call in progress.
type Call struct {
	// Name is that of the controller, the webhook or the converted CRD.
	Name     string
	TimeLeft time.Duration
}

// OutcomeKind is how a sync ended.
type OutcomeKind uint32

// The outcomes, in the order of the WIT.
const (
	Done OutcomeKind = iota
	AgainAfter
	Requeue
	Failed
	Terminal
)

// Outcome is how a sync ended, with the delay or the message.
type Outcome struct {
	Kind    OutcomeKind
	Delay   time.Duration
	Message string
}

// Verdict allows a request, perhaps with a JSON patch, unless it has a Status as its denial.
type Verdict struct {
	Patch, Denial []byte
	Warnings      []string
}

//go:wasmimport davit:controller/context@0.1.1 [resource-drop]call
func dropCall(call uint32)

//go:wasmimport davit:controller/context@0.1.1 [method]call.controller
func callController(call uint32, out unsafe.Pointer)

//go:wasmimport davit:controller/context@0.1.1 [method]call.config
func callConfig(call uint32, out unsafe.Pointer)

//go:wasmimport davit:controller/context@0.1.1 [method]call.host-namespace
func callHostNamespace(call uint32, out unsafe.Pointer)

//go:wasmimport davit:controller/context@0.1.1 [method]call.memory-limit
func callMemoryLimit(call uint32) uint64

//go:wasmimport davit:controller/context@0.1.1 [method]call.time-left-ms
func callTimeLeft(call uint32) uint64

func takeCall(handle uint32) Call {
	const longest = 365 * 24 * 3600 * 1000
	begin()
	defer end()
	callController(handle, out)
	call := Call{textOf(spanAt(0)), time.Duration(min(callTimeLeft(handle), longest)) * time.Millisecond}
	dropCall(handle)
	return call
}

func takeEnvironment(handle uint32) (environment Environment) {
	begin()
	defer end()
	callConfig(handle, out)
	environment.Config = itemsOf[byte](spanAt(0))
	callHostNamespace(handle, out)
	environment.HostNamespace, environment.MemoryLimit = textOf(spanAt(0)), callMemoryLimit(handle)
	dropCall(handle)
	return environment
}

var (
	// The result of an export, aligned for a u64.
	answer [4]uint64
	// What answer points to. The host reads it after the export has returned.
	answered []unsafe.Pointer
)

// respond fills answer with the words that fill appends.
func respond(fill func(words []uint32) []uint32) unsafe.Pointer {
	// The garbage collector's workers run only when another goroutine yields.
	runtime.Gosched()
	begin()
	defer end()
	fill((*[8]uint32)(unsafe.Pointer(&answer))[:0])
	answered = slices.Clone(lent)
	return unsafe.Pointer(&answer)
}

// respondOrFail answers with a result<T, string>.
func respondOrFail(err error, fill func(words []uint32) []uint32) unsafe.Pointer {
	if err != nil {
		message := err.Error()
		return respond(func(words []uint32) []uint32 { return put(append(words, 1), lendText(message)) })
	}
	return respond(func(words []uint32) []uint32 { return fill(append(words, 0)) })
}

// ExplainPanic, when deferred, tells the host why the instance is about to end.
func ExplainPanic() {
	if cause := recover(); cause != nil {
		Panicking(fmt.Sprint("panic: ", cause))
		panic(cause)
	}
}

//go:wasmexport davit:controller/setup@0.1.1#setup
func setup(call uint32) unsafe.Pointer {
	defer ExplainPanic()
	declaration, err := Exported.Setup(takeEnvironment(call))
	return respondOrFail(err, func(words []uint32) []uint32 { return put(words, lend(declaration)) })
}

//go:wasmexport davit:controller/reconciler@0.1.1#sync
func reconcile(call uint32, namespace unsafe.Pointer, namespaceLength uint32, name unsafe.Pointer, nameLength uint32) unsafe.Pointer {
	defer ExplainPanic()
	outcome := Exported.Sync(takeCall(call), Key{text(namespace, namespaceLength), text(name, nameLength)})
	return respond(func(words []uint32) []uint32 {
		words = append(words, uint32(outcome.Kind), 0)
		if outcome.Kind == AgainAfter {
			delay := milliseconds(outcome.Delay)
			return append(words, uint32(delay), uint32(delay>>32))
		}
		return put(words, lendText(outcome.Message))
	})
}

//go:wasmexport davit:controller/filter@0.1.1#filter
func filter(call uint32, watch unsafe.Pointer, watchLength, change uint32,
	first unsafe.Pointer, firstLength uint32, second unsafe.Pointer, secondLength uint32,
) unsafe.Pointer {
	defer ExplainPanic()
	const added = 0
	old, new := text(first, firstLength), text(second, secondLength)
	if change == added {
		old, new = "", old
	}
	keys, err := Exported.Filter(takeCall(call), text(watch, watchLength), old, new)
	var parts Pairs
	for _, key := range keys {
		parts = append(parts, key.Namespace, key.Name)
	}
	return respondOrFail(err, func(words []uint32) []uint32 { return put(words, lendPairs(parts)) })
}

//go:wasmexport davit:controller/indexer@0.1.1#index
func index(call uint32, watch unsafe.Pointer, watchLength uint32, name unsafe.Pointer, nameLength uint32,
	object unsafe.Pointer, objectLength uint32,
) unsafe.Pointer {
	defer ExplainPanic()
	dropCall(call)
	values, err := Exported.Index(text(watch, watchLength), text(name, nameLength), text(object, objectLength))
	return respondOrFail(err, func(words []uint32) []uint32 { return put(words, lendTexts(values)) })
}

//go:wasmexport davit:controller/admission@0.1.1#admit
func admit(call uint32, request unsafe.Pointer, requestLength uint32) unsafe.Pointer {
	defer ExplainPanic()
	const allow, patch, deny = 0, 2, 3
	verdict, err := Exported.Admit(takeCall(call), text(request, requestLength))
	decision, body := uint32(allow), verdict.Patch
	if verdict.Denial != nil {
		decision, body = deny, verdict.Denial
	} else if len(body) > 0 {
		decision = patch
	}
	return respondOrFail(err, func(words []uint32) []uint32 {
		return put(append(words, decision), lend(body), lendTexts(verdict.Warnings))
	})
}

//go:wasmexport davit:controller/conversion@0.1.1#convert
func convert(call uint32, object unsafe.Pointer, objectLength uint32, apiVersion unsafe.Pointer, apiVersionLength uint32) unsafe.Pointer {
	defer ExplainPanic()
	converted, err := Exported.Convert(takeCall(call), text(object, objectLength), text(apiVersion, apiVersionLength))
	return respondOrFail(err, func(words []uint32) []uint32 { return put(words, lend(converted)) })
}
