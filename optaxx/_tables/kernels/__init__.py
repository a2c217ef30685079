"""Native code that groups, sums and moves a table's rows on a CPU, and the choice to use it."""
