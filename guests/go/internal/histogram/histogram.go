// Package histogram turns the growth of a histogram back into observations.
package histogram

import "math"

// Observations returns values that fill each bucket by counts and add up to sum. counts is not
// cumulative, and has one more entry than bounds, for the bucket without an upper bound.
func Observations(bounds []float64, counts []uint64, sum float64) []float64 {
	var values, ceilings []float64
	for bucket, count := range counts {
		ceiling, floor := math.Inf(1), math.Inf(-1)
		if bucket < len(bounds) {
			ceiling = bounds[bucket]
		}
		if bucket > 0 {
			floor = math.Nextafter(bounds[bucket-1], ceiling)
		}
		start := floor
		if bucket == 0 {
			start = min(0, ceiling)
		}
		for range count {
			values, ceilings = append(values, start), append(ceilings, ceiling)
			sum -= start
		}
	}
	// Only the first bucket has no floor, so only it can take what is negative.
	if sum < 0 && counts[0] > 0 {
		values[0] += sum
	}
	for i := 0; i < len(values) && sum > 0; i++ {
		raised := min(values[i]+sum, ceilings[i])
		sum -= raised - values[i]
		values[i] = raised
	}
	return values
}
