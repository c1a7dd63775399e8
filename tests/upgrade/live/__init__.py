"""Tests that run the last release itself. `.ci/install-release` installs it."""
