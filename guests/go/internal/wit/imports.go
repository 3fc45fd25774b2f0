//go:build wasip1

package wit

import (
	"time"
	"unsafe"

	"davit.example/sdk/internal/kinds"
)

// Key names an object.
type Key struct{ Namespace, Name string }

// Error is a refusal by the host or the API server.
type Error struct {
	Code            int
	Reason, Message string
	// Status is the API server's answer, if there was one.
	Status []byte
}

func (e *Error) Error() string { return e.Reason + ": " + e.Message }

var out, in = unsafe.Pointer(&result), unsafe.Pointer(&arguments)

// failure reads the error of a result<T, error>.
func failure() error {
	if uint8(result[0]) == 0 {
		return nil
	}
	err := &Error{Code: int(uint16(result[1])), Reason: textOf(spanAt(2)), Message: textOf(spanAt(4))}
	if uint8(result[6]) == 1 {
		err.Status = itemsOf[byte](spanAt(7))
	}
	return err
}

func jsonResult() ([]byte, error) {
	if err := failure(); err != nil {
		return nil, err
	}
	return itemsOf[byte](spanAt(1)), nil
}

//go:wasmimport davit:controller/cache@0.1.1 get
func cacheGet(watch, watchLength, namespace, namespaceLength, name, nameLength uint32, out unsafe.Pointer)

// CacheGet returns an object's JSON, or "" if the cache lacks it.
func CacheGet(watch string, key Key) (string, error) {
	begin()
	defer end()
	w, namespace, name := lendText(watch), lendText(key.Namespace), lendText(key.Name)
	cacheGet(w.address, w.length, namespace.address, namespace.length, name.address, name.length, out)
	if err := failure(); err != nil || uint8(result[1]) == 0 {
		return "", err
	}
	return textOf(spanAt(2)), nil
}

//go:wasmimport davit:controller/cache@0.1.1 list
func cacheList(watch, watchLength, options, optionCount uint32, out unsafe.Pointer)

//go:wasmimport davit:controller/cache@0.1.1 [method]listing.next-page
func nextPage(listing uint32, out unsafe.Pointer)

//go:wasmimport davit:controller/cache@0.1.1 [resource-drop]listing
func dropListing(listing uint32)

// CacheList passes the JSON of each object to visit, until that returns false.
func CacheList(watch string, options Pairs, visit func(string) bool) error {
	begin()
	w, o := lendText(watch), lendPairs(options)
	cacheList(w.address, w.length, o.address, o.length, out)
	listing, err := result[1], failure()
	end()
	if err != nil {
		return err
	}
	defer dropListing(listing)
	for page := pageOf(listing); len(page) > 0; page = pageOf(listing) {
		for _, object := range page {
			if !visit(object) {
				return nil
			}
		}
	}
	return nil
}

func pageOf(listing uint32) []string {
	begin()
	defer end()
	nextPage(listing, out)
	return textsOf(spanAt(0))
}

func textsOf(list span) []string {
	texts := make([]string, list.length)
	for i, item := range itemsOf[span](list) {
		texts[i] = textOf(item)
	}
	return texts
}

// Operation is a function of the interface client.
type Operation int

// The operations. Those from Create on are writes.
const (
	Get Operation = iota
	List
	Create
	Update
	Patch
	Delete
	DeleteCollection
)

// PatchType is how the body of a patch is read.
type PatchType uint32

// The patch types, in the order of the WIT.
const (
	MergePatch PatchType = iota
	JSONPatch
	StrategicPatch
	ApplyPatch
)

// Request is a call to the API server.
type Request struct {
	Operation                    Operation
	Kind                         kinds.Kind
	Namespace, Name, Subresource string
	PatchType                    PatchType
	Body                         []byte
	Options                      Pairs
}

//go:wasmimport davit:controller/client@0.1.1 get
func clientGet(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 list
func clientList(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 create
func clientCreate(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 update
func clientUpdate(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 patch
func clientPatch(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 delete
func clientDelete(in, out unsafe.Pointer)

//go:wasmimport davit:controller/client@0.1.1 delete-collection
func clientDeleteCollection(in, out unsafe.Pointer)

// Send returns the body of the API server's answer.
func (r *Request) Send() ([]byte, error) {
	begin()
	defer end()
	kind := r.Kind
	words := put(arguments[:0], lendText(kind.Group), lendText(kind.Version), lendText(kind.Kind), lendText(kind.Plural))
	words = append(words, flag(kind.Namespaced))
	words = put(words, lendText(r.Namespace), lendText(r.Name), lendText(r.Subresource))
	switch r.Operation {
	case Patch:
		words = put(append(words, uint32(r.PatchType)), lend(r.Body))
	case Create, Update:
		words = put(words, lend(r.Body))
	}
	put(words, lendPairs(r.Options))
	switch r.Operation {
	case Get:
		clientGet(in, out)
	case List:
		clientList(in, out)
	case Create:
		clientCreate(in, out)
	case Update:
		clientUpdate(in, out)
	case Patch:
		clientPatch(in, out)
	case Delete:
		clientDelete(in, out)
	case DeleteCollection:
		clientDeleteCollection(in, out)
	}
	return jsonResult()
}

//go:wasmimport davit:controller/client@0.1.1 discover
func clientDiscover(path, length uint32, out unsafe.Pointer)

// Discover returns a discovery document of the API server.
func Discover(path string) ([]byte, error) {
	begin()
	defer end()
	p := lendText(path)
	clientDiscover(p.address, p.length, out)
	return jsonResult()
}

// Response is the answer to outbound HTTP.
type Response struct {
	Status  int
	Headers Pairs
	Body    []byte
}

//go:wasmimport davit:controller/http-client@0.1.1 send
func httpSend(method, methodLength, url, urlLength, headers, headerCount, body, bodyLength, hasTimeout uint32, timeoutMs uint64, out unsafe.Pointer)

// SendHTTP sends a request outside the cluster. A timeout of 0 leaves it to the host.
func SendHTTP(method, url string, headers Pairs, body []byte, timeout time.Duration) (Response, error) {
	begin()
	defer end()
	m, u, h, b := lendText(method), lendText(url), lendPairs(headers), lend(body)
	httpSend(m.address, m.length, u.address, u.length, h.address, h.length, b.address, b.length,
		flag(timeout > 0), milliseconds(timeout), out)
	if err := failure(); err != nil {
		return Response{}, err
	}
	return Response{int(uint16(result[1])), textsOf(span{result[2], 2 * result[3]}), itemsOf[byte](spanAt(4))}, nil
}

// milliseconds rounds up, so that a timer never ends early.
func milliseconds(duration time.Duration) uint64 {
	return (uint64(max(duration, 0)) + 999_999) / 1_000_000
}
