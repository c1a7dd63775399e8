"""The sync service: copies logs between deployments, and moves sessions. See docs/sync.md."""
