"""What a log means: state, order, findings and lineage. Knows no engine and needs no torch."""
