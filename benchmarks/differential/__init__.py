"""The parts of the differential test of the prover, which `benchmarks.soundness` runs."""
