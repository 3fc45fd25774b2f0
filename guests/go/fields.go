//go:build wasip1

package sdk

import (
	"reflect"
	"unsafe"
)

// fieldOf returns a field of the struct that holder points to, even an unexported one. The result
// is not valid if there is no such field. The build accepts only the versions of controller-runtime
// whose fields are known.
func fieldOf(holder any, name string) reflect.Value {
	value := reflect.ValueOf(holder)
	if value.Kind() != reflect.Pointer || value.Elem().Kind() != reflect.Struct {
		return reflect.Value{}
	}
	field := value.Elem().FieldByName(name)
	if !field.IsValid() {
		return field
	}
	return reflect.NewAt(field.Type(), unsafe.Pointer(field.UnsafeAddr())).Elem()
}

// field returns the value of a field, if it exists and has that type.
func field[T any](holder any, name string) (value T, ok bool) {
	if found := fieldOf(holder, name); found.IsValid() {
		value, ok = found.Interface().(T)
	}
	return value, ok
}
