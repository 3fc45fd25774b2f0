//go:build wasip1

package wit

import "unsafe"

// Level is how much a line of the log matters.
type Level int

// The levels, in the order of the WIT.
const (
	LevelOff Level = iota - 1
	LevelError
	LevelWarn
	LevelInfo
	LevelDebug
	LevelTrace
)

//go:wasmimport davit:controller/log@0.1.1 max-level
func logMaxLevel(out unsafe.Pointer)

// MaxLevel is the most detailed level that the host keeps.
func MaxLevel() Level {
	begin()
	defer end()
	if logMaxLevel(out); uint8(result[0]) == 0 {
		return LevelOff
	}
	return Level(uint8(result[0] >> 8))
}

//go:wasmimport davit:controller/log@0.1.1 write
func logWrite(level, message, messageLength, fields, fieldCount uint32)

// Log writes one line.
func Log(level Level, message string, fields Pairs) {
	begin()
	defer end()
	m, f := lendText(message), lendPairs(fields)
	logWrite(uint32(level), m.address, m.length, f.address, f.length)
}

//go:wasmimport davit:controller/log@0.1.1 panicking
func logPanicking(message, length uint32)

// Panicking gives the host the cause of a trap or an exit, in case one follows in this call.
func Panicking(message string) {
	begin()
	defer end()
	m := lendText(message)
	logPanicking(m.address, m.length)
}

// Subject is the object that an event is about.
type Subject struct{ APIVersion, Kind, Namespace, Name, UID string }

//go:wasmimport davit:controller/recorder@0.1.1 emit
func emit(hasSubject, apiVersion, apiVersionLength, kind, kindLength, namespace, namespaceLength, name, nameLength,
	uid, uidLength, isWarning, reason, reasonLength, message, messageLength uint32, out unsafe.Pointer)

// Emit records a Kubernetes event.
func Emit(subject Subject, isWarning bool, reason, message string) error {
	begin()
	defer end()
	w := put(arguments[:0], lendText(subject.APIVersion), lendText(subject.Kind), lendText(subject.Namespace),
		lendText(subject.Name), lendText(subject.UID), lendText(reason), lendText(message))
	emit(1, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], flag(isWarning), w[10], w[11], w[12], w[13], out)
	return failure()
}

//go:wasmimport davit:controller/health@0.1.1 report
func healthReport(check, checkLength, hasFailed, message, messageLength, hasLifetime uint32, lifetimeMs uint64, out unsafe.Pointer)

// ReportHealth reports the result of a check.
func ReportHealth(check string, problem error) error {
	message := ""
	if problem != nil {
		message = problem.Error()
	}
	begin()
	defer end()
	c, m := lendText(check), lendText(message)
	healthReport(c.address, c.length, flag(problem != nil), m.address, m.length, 0, 0, out)
	return failure()
}

//go:wasmimport davit:controller/metrics@0.1.1 add
func metricAdd(name, nameLength, labels, labelCount uint32, value float64, out unsafe.Pointer)

//go:wasmimport davit:controller/metrics@0.1.1 set
func metricSet(name, nameLength, labels, labelCount uint32, value float64, out unsafe.Pointer)

//go:wasmimport davit:controller/metrics@0.1.1 observe
func metricObserve(name, nameLength, labels, labelCount uint32, value float64, out unsafe.Pointer)

//go:wasmimport davit:controller/metrics@0.1.1 remove
func metricRemove(name, nameLength, labels, labelCount uint32, out unsafe.Pointer)

// MetricChange is a function of the interface metrics.
type MetricChange int

// The changes of a series.
const (
	Add MetricChange = iota
	Set
	Observe
	Remove
)

// ChangeMetric changes one series.
func ChangeMetric(change MetricChange, name string, labels []string, value float64) error {
	begin()
	defer end()
	n, l := lendText(name), lendTexts(labels)
	switch change {
	case Add:
		metricAdd(n.address, n.length, l.address, l.length, value, out)
	case Set:
		metricSet(n.address, n.length, l.address, l.length, value, out)
	case Observe:
		metricObserve(n.address, n.length, l.address, l.length, value, out)
	case Remove:
		metricRemove(n.address, n.length, l.address, l.length, out)
	}
	return failure()
}
