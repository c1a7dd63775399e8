"""What a heavy session costs a small one on the same runner. See docs/performance.md."""
