"""The only layer that locks, wakes, forks, starts threads and processes, or sets file modes."""
