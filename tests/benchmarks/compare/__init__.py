"""The cost of a step, in Tenure and in its peers. docs/performance.md has the method."""
