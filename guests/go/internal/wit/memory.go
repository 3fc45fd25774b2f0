//go:build wasip1

// Package wit is the canonical ABI of davit:controller. It is not generated, because the allocator
// of generated bindings traps when the garbage collector runs.
package wit

import (
	"strings"
	"sync"
	"unsafe"
)

var (
	// The WASI adapter asks for its stack and state before Go has a heap.
	early     [3 << 16]byte
	earlyUsed uintptr
	hasHeap   bool

	// An allocation can switch goroutines, so an import holds this until it has read its result.
	importLock sync.Mutex
	// What the host points to by address alone, which the garbage collector cannot see.
	lent []unsafe.Pointer
	// These are globals because a stack can move while the host calls cabi_realloc.
	arguments, result [24]uint32
)

func init() { hasHeap = true }

//go:linkname procPin runtime.procPin
func procPin() int

//go:linkname procUnpin runtime.procUnpin
func procUnpin()

//go:wasmimport wasi_snapshot_preview1 adapter_monotonic_clock_set_paused
func pauseClock(paused bool)

// realloc may call no import. A pinned goroutine neither yields nor starts or assists a collection,
// which poll timers. A growing heap still reads the clock, so the adapter must answer that itself.
//
//go:wasmexport cabi_realloc
//go:nosplit
func realloc(old unsafe.Pointer, oldSize, _, size uint32) unsafe.Pointer {
	if !hasHeap {
		start := uintptr(unsafe.Pointer(&early))
		offset := (start+earlyUsed+15)&^15 - start
		earlyUsed = offset + uintptr(size)
		return unsafe.Add(unsafe.Pointer(&early), offset)
	}
	procPin()
	pauseClock(true)
	block := allocate(old, oldSize, size)
	pauseClock(false)
	procUnpin()
	return block
}

//go:noinline
func allocate(old unsafe.Pointer, oldSize, size uint32) unsafe.Pointer {
	block := unsafe.Pointer(unsafe.SliceData(make([]uint64, size/8+1)))
	copy(unsafe.Slice((*byte)(block), size), unsafe.Slice((*byte)(old), oldSize))
	lent = append(lent, block)
	return block
}

func begin() { importLock.Lock() }

func end() {
	clear(lent)
	lent = lent[:0]
	importLock.Unlock()
}

// A span is the address and the length of a string or a list.
type span struct{ address, length uint32 }

func lend[T any](items []T) span {
	start := unsafe.Pointer(unsafe.SliceData(items))
	lent = append(lent, start)
	return span{uint32(uintptr(start)), uint32(len(items))}
}

// lendText repairs the text first, since invalid UTF-8 is a trap.
func lendText(text string) span {
	text = strings.ToValidUTF8(text, "\uFFFD")
	return lend(unsafe.Slice(unsafe.StringData(text), len(text)))
}

func lendTexts(texts []string) span {
	spans := make([]span, len(texts))
	for i, text := range texts {
		spans[i] = lendText(text)
	}
	return lend(spans)
}

// Pairs is a list of names and values, in turn.
type Pairs []string

func lendPairs(pairs Pairs) span {
	list := lendTexts(pairs)
	return span{list.address, list.length / 2}
}

// put appends spans to the words of a record.
func put(words []uint32, spans ...span) []uint32 {
	for _, s := range spans {
		words = append(words, s.address, s.length)
	}
	return words
}

func spanAt(word int) span { return span{result[word], result[word+1]} }

func itemsOf[T any](list span) []T {
	if list.length == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Add(nil, list.address)), list.length)
}

func textOf(s span) string { return text(unsafe.Add(nil, s.address), s.length) }

func text(start unsafe.Pointer, length uint32) string {
	return unsafe.String((*byte)(start), length)
}

func flag(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}
