package histogram

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestObservationsGiveTheSameBucketsAndSum(t *testing.T) {
	bounds, random := []float64{0.1, 1, 10}, rand.New(rand.NewPCG(1, 1))
	tally := func(values []float64) (counts []uint64, sum float64) {
		counts = make([]uint64, len(bounds)+1)
		for _, value := range values {
			bucket, _ := slices.BinarySearch(bounds, value)
			counts[bucket]++
			sum += value
		}
		return counts, sum
	}
	for range 2000 {
		values := make([]float64, random.IntN(6))
		for i := range values {
			values[i] = []float64{-3, 0, 0.05, 0.1, 0.7, 1, 4, 10, 250}[random.IntN(9)]
		}
		counts, sum := tally(values)
		again, sumAgain := tally(Observations(bounds, counts, sum))
		if !slices.Equal(counts, again) || math.Abs(sum-sumAgain) > 1e-9 {
			t.Fatalf("%v gave %v with the sum %v", values, again, sumAgain)
		}
	}
}
