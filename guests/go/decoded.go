//go:build wasip1

package sdk

import (
	"fmt"
	"hash/maphash"
	"reflect"
	"unsafe"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// decodedObjects spares decoding an object again until it changes. The key holds the JSON itself,
// and so the UID and the version, which could not be found in it without decoding.
type decodedObjects struct {
	// When recent is full it becomes older, and what was not read meanwhile is dropped.
	recent, older map[decodedKey]client.Object
	// size and limit are bytes of JSON in recent.
	size, limit int
	// readOnce has hashes of JSON. A first sync of all keys would otherwise fill recent, and linear
	// memory never shrinks.
	readOnce map[uint64]struct{}
}

type decodedKey struct {
	as   reflect.Type
	json string
}

var decoded decodedObjects

const maxReadOnce = 1 << 15

var hashSeed = maphash.MakeSeed()

// retention says when a decoded object is kept.
type retention int

const (
	never retention = iota
	atSecondRead
	atOnce
)

// decode returns an object of the type of prototype. It is shared, as in an informer.
func (s *scope) decode(prototype client.Object, text string, keep retention) (client.Object, error) {
	key := decodedKey{reflect.TypeOf(prototype), text}
	if object, ok := decoded.recent[key]; ok {
		return object, nil
	}
	object, ok := decoded.older[key]
	if !ok {
		var err error
		if object, err = s.decodeAnew(key); err != nil {
			return nil, fmt.Errorf("a cached %s cannot be decoded: %w", s.watched.kind.Kind, err)
		}
	}
	if keep == atOnce || keep == atSecondRead && (ok || decoded.wasRead(text)) {
		decoded.add(key, object)
	}
	return object, nil
}

func (s *scope) decodeAnew(key decodedKey) (client.Object, error) {
	object := reflect.New(key.as.Elem()).Interface().(client.Object)
	var target any = object
	// Its own decoder needs a kind, which the items of a list lack.
	if loose, ok := object.(*unstructured.Unstructured); ok {
		target = &loose.Object
	}
	if err := json.Unmarshal(unsafe.Slice(unsafe.StringData(key.json), len(key.json)), target); err != nil {
		return nil, err
	}
	if s.Transform != nil {
		transformed, err := s.Transform(object)
		if err != nil {
			return nil, err
		}
		if reflect.TypeOf(transformed) != key.as {
			return nil, fmt.Errorf("the cache's transform returned a %T", transformed)
		}
		object = transformed.(client.Object)
	}
	object.GetObjectKind().SetGroupVersionKind(gvkOf(s.watched.kind))
	return object, nil
}

// wasRead notes a read, and says whether it repeats one.
func (d *decodedObjects) wasRead(text string) bool {
	if d.readOnce == nil || len(d.readOnce) >= maxReadOnce {
		d.readOnce = map[uint64]struct{}{}
	}
	hash := maphash.String(hashSeed, text)
	_, isRepeat := d.readOnce[hash]
	d.readOnce[hash] = struct{}{}
	return isRepeat
}

func (d *decodedObjects) add(key decodedKey, object client.Object) {
	if d.recent == nil || d.size > d.limit {
		d.older, d.recent, d.size = d.recent, map[decodedKey]client.Object{}, 0
	}
	d.recent[key] = object
	d.size += len(key.json)
}
