"""The compaction service: turns a long history into a checkpoint. See docs/compaction.md."""
