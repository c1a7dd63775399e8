"""The ownership service: grants, renews and revokes leases. docs/ownership.md has the protocol."""
